"""The run folder, its logs, and what the console shows while a run goes."""
