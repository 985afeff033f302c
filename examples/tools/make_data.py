"""Write conversations with one tool call each: `python examples/tools/make_data.py FILE`."""

import json
import random
import sys
from pathlib import Path

PARAMETERS = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
TOOL = {"name": "stock", "description": "How many of an item are in the store.", "parameters": PARAMETERS}


def row(item: str, count: int) -> dict:
    turns = {
        "user": f"How many {item} are left?",
        "tool_call": json.dumps({"name": "stock", "arguments": {"item": item}}),
        "tool_response": json.dumps({"count": count}),
        "assistant": f"There are {count} {item} left.",
    }
    return {"messages": [{"role": role, "content": text} for role, text in turns.items()], "tools": [TOOL]}


if __name__ == "__main__":
    file, rng = Path(sys.argv[1]), random.Random(0)
    colours = ["red", "blue", "green", "white", "black"]
    things = ["tents", "lamps", "chairs", "kites", "mugs", "drums", "boots", "maps"]
    rows = [row(f"{colour} {thing}", rng.randint(2, 99)) for colour in colours for thing in things]
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(each) + "\n" for each in rows))
