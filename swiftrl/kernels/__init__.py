"""Faster or leaner forms of a model's layers and its LM head. --tuned_layers turns them on."""
