"""What a command tells the Python program that started it, if one did."""

import json
import os
from pathlib import Path
from typing import Any

from swiftrl.console import is_first_rank

FILE = "SWIFTRL_OUTCOME"


def tell(**facts: object) -> None:
    if (file := os.environ.get(FILE)) and is_first_rank():
        with open(file, "a", encoding="utf-8") as stream:
            stream.write(json.dumps(facts, default=os.path.abspath) + "\n")


def told(file: Path) -> dict[str, Any]:
    lines = file.read_text(encoding="utf-8").splitlines()
    return {name: value for line in lines for name, value in json.loads(line).items()}
