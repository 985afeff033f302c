"""The flags, one dataclass a topic. A class's docstring is its heading in --help and in docs/flags.md."""
