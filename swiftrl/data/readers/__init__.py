"""Files as streams of records. Memory does not grow with the file."""
