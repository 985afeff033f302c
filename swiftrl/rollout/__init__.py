"""Sampling completions: the engine interface, and the built-in sampler and vLLM behind it."""
