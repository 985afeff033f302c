"""Loading a model and its tokenizer, choosing its device and precision, LoRA, and merged weights for sampling."""
