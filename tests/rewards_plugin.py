"""Rewards for the trainers' tests, loaded as a plugin."""

import zlib

from swiftrl.rewards import reward


@reward
def checksum(completions):
    return [zlib.crc32(text.encode()) / 2**32 for text in completions]


@reward
def half_dead(completions, solution):
    """Equal throughout the groups of even rows, at a value whose mean float32 does not get exactly."""
    return [score if int(row) % 2 else 0.1 for score, row in zip(checksum(completions), solution, strict=True)]


@reward
def constant(completions):
    return [0.1] * len(completions)


@reward
def digits(completions):
    return [sum(character.isdigit() for character in text) / max(1, len(text)) for text in completions]
