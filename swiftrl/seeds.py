"""Random numbers that follow from what they are for, and so are the same on every rank and after a resumption."""

import random


def seeded(occasion: object) -> random.Random:
    return random.Random(repr(occasion))
