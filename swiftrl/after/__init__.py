"""Using a trained model: merging, answering, scoring, writing and serving it."""
