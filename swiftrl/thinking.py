"""Reasoning in an assistant message: in a field of its own, or in tags at the start of the content."""

import re

FIELDS = ("reasoning_content", "thinking", "reasoning")  # datasets and templates use all three names
TAG = r"(?:\w+:)?think>"
# Gemma 4 has tags of its own.
EMPTY_THINKING = re.compile(rf"\A\s*(?:(?:<{TAG}\s*)?</{TAG}|<\|channel>thought\s*<channel\|>)\s*")
# At the end of a generation prompt, an open block makes the model think, and an empty one keeps it from thinking.
FINAL_BLOCK = re.compile(rf"(?:(?:<{TAG}\s*)?</{TAG}|<{TAG}|<\|channel>thought\s*(?:<channel\|>)?)\s*\Z")
INLINE = re.compile(r"(?s)\A\s*(?:<think>)?(.*?)</think>")


def empty_block(generation_prompt: str) -> str:
    """Return the empty thinking block that a generation prompt ends with, if any."""
    found = FINAL_BLOCK.search(generation_prompt[-80:])
    return found[0] if found and EMPTY_THINKING.match(found[0]) else ""
