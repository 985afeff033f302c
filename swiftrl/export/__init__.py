"""Merging adapters, and writing the folders that are exported, uploaded and served."""
