"""What happens between the model's turns: tools, environments and schedulers, behind one interface. No torch."""
