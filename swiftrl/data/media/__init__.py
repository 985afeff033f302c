"""Images and videos. Before training they are measured; during it they are decoded, a batch at a time."""
