"""Running on several ranks: their collective calls, and the backend that wraps the models."""
