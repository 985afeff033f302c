"""A run folder as curves and one page."""
