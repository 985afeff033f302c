"""Flags: their declarations, parser, derived defaults and cross-checks. Nothing here imports torch."""
