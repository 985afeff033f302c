"""A padded batch as one row, in which a group's prompt stands once. Every method scores tokens through this."""
