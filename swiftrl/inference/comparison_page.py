"""The page that shows a comparison: its table, and the rows that changed most, side by side."""

from pathlib import Path

from swiftrl.data.rows import SEEN
from swiftrl.inference.comparison import Difference, Pair, prompt_of
from swiftrl.inference.results import Record
from swiftrl.report.logs import numbers
from swiftrl.report.page import rendered
from swiftrl.report.samples import IMAGES, thumbnail

ROWS = 25  # in each of the three sections
COMPLETIONS = 4  # of a row on each side


def comparison_page(names: list[str], pairs: list[Pair], differences: list[Difference]) -> str:
    metric = differences[0].metric
    scored = [(means[1] - means[0], means, pair) for pair in pairs if (means := pair.means(metric))]
    scored.sort(key=lambda row: -abs(row[0]))
    sections = {
        "Lost": [row for row in scored if row[0] < -1e-12],
        "Won": [row for row in scored if row[0] > 1e-12],
        "Unchanged": [row for row in scored if abs(row[0]) <= 1e-12],
    }
    views = [
        {"title": title, "count": len(rows), "rows": [_view(pair, means, metric) for _, means, pair in rows[:ROWS]]}
        for title, rows in sections.items()
    ]
    return rendered("comparison.html", names=names, differences=differences, metric=metric, sections=views)


def _view(pair: Pair, means: tuple[float, float], metric: str) -> dict[str, object]:
    first = pair.after[0]
    media = [str(name) for column in SEEN if isinstance(first.get(column), list) for name in first[column]]
    return {
        "label": pair.label,
        "prompt": "\n\n".join(str(message.get("content")) for message in prompt_of(first)),
        "images": [(Path(name[:200]).name, thumbnail(name)) for name in media[:IMAGES]],
        "reference": first["labels"] if first.get("labels") is not None else first.get("solution"),
        "means": means,
        "sides": [[_completion(each, metric) for each in side[:COMPLETIONS]] for side in (pair.before, pair.after)],
    }


def _completion(record: Record, metric: str) -> dict[str, object]:
    text = record["response"]
    if "rollout_infos" in record:
        turns = [message for message in record["messages"] if message.get("role") != "system"][len(prompt_of(record)) :]
        text = "\n".join(f"[{turn.get('role')}] {turn.get('content')}" for turn in turns)
    return {"text": text, "score": numbers(record).get(metric), "truncated": record.get("finish_reason") == "length"}
