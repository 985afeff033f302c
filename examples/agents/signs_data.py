"""Write the rows of signs.sh: `python signs_data.py FOLDER`."""

import json
import sys
from pathlib import Path

COLOURS = {
    "train": ["red", "blue", "green", "yellow", "black", "white", "orange", "brown", "silver", "violet"],
    "val": ["pink", "purple", "grey", "golden"],  # training never sees these
}


def write_rows(folder: Path) -> None:
    """The rows of `blank` are those of `val` without their signs."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, split, count in (("train", "train", 1000), ("val", "val", 100), ("blank", "val", 100)):
        configs = [{"seed": seed, "colours": COLOURS[split], "blank": name == "blank"} for seed in range(count)]
        rows = [{"messages": [{"role": "user", "content": "Start."}], "env_config": config} for config in configs]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    write_rows(Path(sys.argv[1]))
