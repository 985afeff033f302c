"""Random generators that are seeded by a key, and so are the same on every rank and after a resume."""

import random


def seeded(key: object) -> random.Random:
    return random.Random(repr(key))
