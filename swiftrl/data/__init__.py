"""Files -> rows -> token ids and loss masks. No torch."""
