"""Generating from a trained model, on the engines that training uses, and scoring the results."""
