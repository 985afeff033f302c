"""The lines that are written for completions: ms-swift's, and LLaMA-Factory's."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from swiftrl.data.encode import Example
from swiftrl.data.media.sources import without_url_secrets
from swiftrl.inference.metrics import is_score
from swiftrl.inference.results import Record
from swiftrl.rewards.styles import Sample
from swiftrl.runs.folder import RunFolder, json_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def record_of(sample: Sample, tokenizer: "PreTrainedTokenizerBase") -> Record:
    """Return a line of the results file, as ms-swift writes it, with the row's other columns."""
    row = sample.row
    own = {
        "response": sample.text,
        "labels": row.columns.get("labels"),
        **({"logprobs": {"content": _tokens(sample, tokenizer)}} if sample.log_probs else {}),
        "messages": sample.messages,
        **({"rollout_infos": sample.infos} if sample.transcript else {}),
        "finish_reason": "length" if sample.truncated else "stop",
    }
    columns = without_url_secrets(row).as_record().items()
    return own | {f"data_{name}" if is_score(name) else name: value for name, value in columns if name not in own}


def _tokens(sample: Sample, tokenizer: "PreTrainedTokenizerBase") -> list[Record]:
    texts = tokenizer.batch_decode([[token] for token in sample.token_ids])
    return [
        {"token": text, "token_id": token, "logprob": log_prob, "bytes": list(text.encode())}
        for text, token, log_prob in zip(texts, sample.token_ids, sample.log_probs, strict=True)
    ]


def write_predictions(
    folder: Path,
    prompts: Iterable[Example],
    records: Iterable[Record],
    metrics: dict[str, float],
    tokenizer: "PreTrainedTokenizerBase",
) -> None:
    """The files of --do_predict. `prompts` has one for each record."""
    texts = (tokenizer.decode(prompt["prompt"], skip_special_tokens=True) for prompt in prompts)
    lines = (
        json_line({"prompt": text, "predict": record["response"], "label": record["labels"]})
        for text, record in zip(texts, records, strict=True)
    )
    RunFolder(folder).replace("generated_predictions.jsonl", lines)
    named = {f"predict_{name}": value for name, value in metrics.items()}
    RunFolder(folder).replace("predict_results.json", [json.dumps(named, indent=2)])
