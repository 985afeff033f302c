"""The flags, one dataclass per flag group. A class's docstring is its heading in --help and in docs/flags.md."""
