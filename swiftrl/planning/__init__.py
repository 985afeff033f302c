"""What fits and what is fastest: sizes from the model, a memory model, a time model, and a search over both."""
