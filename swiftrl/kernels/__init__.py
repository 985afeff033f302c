"""Faster or leaner forms of LoRA layers, MLPs, the last layer and the LM head. --tuned_layers turns them on."""
