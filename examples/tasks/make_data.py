"""Write a shop's messages for a classifier, and its notes for an embedding and a reranker.

    python make_data.py FOLDER

The held-out rows have wordings, names and items that training never sees.
"""

import json
import random
import sys
from pathlib import Path

NAMES = "Ada Ben Cleo Dev Eli Fay Gus Hana Ivo Jude Kai Lena Milo Nia Omar Pia Raj Sol Tess Uma"
ITEMS = "lamp kettle chair rug mirror blender desk clock fan sofa helmet tent camera mattress toaster guitar"
# For each topic: what a customer asks, and how the shop's note on it reads. The last two questions are held out.
TOPICS = {
    "delivery": (
        ["Where is the {}?", "When will the {} arrive?", "Has the {} been shipped?", "The {} has not come yet.",
         "Can I track the {}?", "Is the {} on its way?", "How long until the {} gets here?"],
        "left the depot by van",
    ),
    "billing": (
        ["What did the {} cost?", "I was charged twice for the {}.", "Send me the invoice for the {}.",
         "Has the {} been paid for?", "The price of the {} is wrong.", "How much is owed on the {}?",
         "Did my card go through for the {}?"],
        "is entered in ledger B",
    ),
    "returns": (
        ["Can I send the {} back?", "I want a refund for the {}.", "How do I return the {}?",
         "Please take back the {}.", "I no longer want the {}.", "May I exchange the {}?",
         "I changed my mind about the {}."],
        "has a label for bay 4",
    ),
    "repairs": (
        ["The {} is broken.", "Can you fix the {}?", "The {} stopped working.", "Is the {} under warranty?",
         "A part of the {} fell off.", "The {} has a crack in it.", "Something is wrong with the {}."],
        "is with the workshop",
    ),
}  # fmt: skip


def rows(count: int, held_out: bool) -> list[dict[str, object]]:
    rng, written = random.Random(held_out), []
    names, items = (pool.split()[-6:] if held_out else pool.split()[:-6] for pool in (NAMES, ITEMS))
    for _ in range(count):
        (name, other_name), (item, other_item) = rng.sample(names, 2), rng.sample(items, 2)
        topic, other_topic = rng.sample(list(TOPICS), 2)
        questions = TOPICS[topic][0]
        question = rng.choice(questions[-2:] if held_out else questions[:-2]).format(item)
        about = [(name, item, topic), (other_name, item, topic), (name, other_item, topic), (name, item, other_topic)]
        positive, *negatives = (f"{who}'s {what} {TOPICS[why][1]}." for who, what, why in about)
        written.append(
            {"query": f"This is {name}. {question}", "label": topic, "positive": positive, "negative": negatives}
        )
    return written


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in (("train", 320), ("val", 80)):
        for task, columns in (("classes", ("query", "label")), ("search", ("query", "positive", "negative"))):
            lines = [json.dumps({name: row[name] for name in columns}) + "\n" for row in rows(count, split == "val")]
            (folder / f"{task}_{split}.jsonl").write_text("".join(lines))
