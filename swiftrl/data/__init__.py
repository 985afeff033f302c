"""Files -> rows -> token ids and loss masks. Only `media` imports torch."""
