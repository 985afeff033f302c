"""Write the demo's data: `python examples/demo/make_data.py`.

Each row is a short order note and a question about one of its six facts. The held-out rows use names, towns,
colours and goods that training never sees, so a model can score only by reading the note.
"""

import json
import random
from pathlib import Path

VALUES = {
    "name": "Nadia Oscar Priya Hugo Clara Felix Amara Jonas Irene Mateo Sofia Victor | Elena Marcus Yara Dmitri Lucy",
    "town": "Lima Oslo Cairo Dublin Madrid Boston Vienna Sydney Berlin Tokyo Lisbon Denver | Prague Austin Rome Seoul",
    "colour": "green blue red yellow white black orange grey | purple brown pink silver",
    "goods": "lamps chairs mugs kites towels clocks pencils plates scarves boots | tents pillows baskets candles",
    "day": "Monday Tuesday Wednesday Thursday Friday | Saturday Sunday",
    "count": "3 4 6 7 9 12 15 20 24 30 | 5 8 18 40",
}
NOTES = [
    "{name} ordered {count} {colour} {goods}. They reach {town} on {day}.",
    "On {day}, {count} {colour} {goods} go to {name} in {town}.",
    "A van leaves for {town} on {day} with {count} {colour} {goods} for {name}.",
]
QUESTIONS = {
    "name": "Who is the customer?",
    "town": "Which city is the order for?",
    "colour": "What colour are the goods?",
    "goods": "What kind of goods are they?",
    "day": "Which day is the delivery?",
    "count": "How many are there?",
}


def make_rows(count: int, held_out: bool) -> list[dict]:
    rng, rows = random.Random(held_out), []
    for index in range(count):
        facts = {kind: rng.choice(values.split("|")[held_out].split()) for kind, values in VALUES.items()}
        asked = list(QUESTIONS)[index % len(QUESTIONS)]
        note = rng.choice(NOTES).format(**facts)
        messages = [
            {"role": "user", "content": f"{note} {QUESTIONS[asked]}"},
            {"role": "assistant", "content": facts[asked]},
        ]
        wrong = facts[rng.choice([kind for kind in facts if kind != asked])]
        rows.append({"messages": messages, "solution": facts[asked], "rejected_response": wrong})
    return rows


if __name__ == "__main__":
    for name, rows in (("train", make_rows(300, held_out=False)), ("val", make_rows(60, held_out=True))):
        Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
