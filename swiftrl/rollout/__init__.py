"""Sampling completions: the engine interface, and the built-in sampler behind it."""
