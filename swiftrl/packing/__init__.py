"""A micro-batch as one row that holds a prefix tree, so that shared tokens are computed once and padding never is."""
