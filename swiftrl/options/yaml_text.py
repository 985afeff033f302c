"""Reads YAML so that each value keeps the text that was typed. A normal parser would read `0123` as octal 83."""

import re
from collections.abc import Iterable
from typing import Any

import yaml

from swiftrl.errors import UserError, require

MAX_VALUES = 20_000  # after YAML aliases are expanded
NUMBER = re.compile(r"[-+]?((0|[1-9](_?\d)*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
TAG = "tag:yaml.org,2002:"


def without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        require(key not in values, f"the key `{key}` is there twice. Keep one.")
        values[key] = value
    return values


def read_yaml(data: bytes) -> object:
    """Top-level values and their list items stay strings. In a nested mapping, numbers and booleans are parsed."""
    root = yaml.compose(data, yaml.SafeLoader)
    return root and _Reader().value(root, 0)


class _Reader:
    count = 0  # the nodes that were read so far

    def value(self, node: yaml.Node, depth: int) -> Any:
        """Convert a node. `depth` is the number of mappings that enclose it."""
        self.count += 1
        require(self.count <= MAX_VALUES, f"with its aliases written out, it has over {MAX_VALUES:,} values.")
        if not node.tag.startswith(TAG) or "python" in node.tag:
            raise UserError(f"line {node.start_mark.line + 1} has the tag {node.tag}. Write a plain value.")
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, depth) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth)
        if node.tag == f"{TAG}null":
            return None
        if depth < 2 or node.style:
            return node.value
        if node.tag == f"{TAG}bool":
            return yaml.SafeLoader.bool_values[node.value.lower()]
        if NUMBER.fullmatch(node.value):
            return int(node.value) if node.value.lstrip("+-").replace("_", "").isdecimal() else float(node.value)
        return node.value

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own = []
        for key, value in node.value:
            require(isinstance(key, yaml.ScalarNode), f"the key on line {key.start_mark.line + 1} is not a name.")
            if key.tag == f"{TAG}merge":
                for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    merged = self.value(base, depth) | merged
            else:
                is_environment = (depth, key.value) == (0, "ENV")  # environment variables stay strings too
                own.append((key.value, self.value(value, 0 if is_environment else depth + 1)))
        return merged | without_repeats(own)
