"""Flags: their declarations, the parser, defaults that depend on other flags, and cross-checks. No torch."""
