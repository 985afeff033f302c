"""Faster and leaner forms of a model's layers and head. `install.tune` puts them in."""
