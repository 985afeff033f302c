"""The three ways in which reward functions expect to be called: ms-swift's, TRL's and verl's."""

import inspect
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from swiftrl.data.messages import structured
from swiftrl.data.rows import MEDIA, Row
from swiftrl.rewards.signature import accepted

Function = Callable[..., Any]
Lists = dict[str, list[Any]]  # a value for each completion, by keyword


@dataclass(frozen=True)
class Sample:
    row: Row
    text: str
    token_ids: list[int]
    truncated: bool
    empty_thinking: str = ""  # the block that ends the prompt when thinking is off

    def value(self, column: str) -> Any:
        return self.row.columns.get(column, self.row.fields.get(column))

    @property
    def prompt(self) -> object:
        """Equal for equal prompts."""
        row = self.row
        return repr(row.messages), (row.file, row.line) if row.fields.keys() & MEDIA else None

    @property
    def reply(self) -> list[dict[str, str]]:
        return [{"role": "assistant", "content": self.text}]


@dataclass(frozen=True)
class Style:
    call: Callable[[Function, Sequence[Sample], Lists, Any], Any]
    supplied: Callable[[set[str]], set[str]]  # the keywords that it adds, given the data's columns
    positional: int = 0  # arguments that are passed by position


def swift_keywords(samples: Sequence[Sample]) -> Lists:
    prompts: dict[object, int] = {}
    return {
        "messages": [sample.row.messages + sample.reply for sample in samples],
        "is_truncated": [sample.truncated for sample in samples],
        "finish_reason": ["length" if sample.truncated else "stop" for sample in samples],
        "response_token_ids": [sample.token_ids for sample in samples],
        "prompt_id": [f"prompt_{prompts.setdefault(s.prompt, len(prompts))}" for s in samples],
        "request_id": [uuid.uuid4().hex for _ in samples],
        "rollout_infos": [{} for _ in samples],
        "dataset": [sample.row.dataset for sample in samples],
    }


def _call_swift(function: Function, samples: Sequence[Sample], columns: Lists, state: Any) -> Any:
    keywords = {**columns, **swift_keywords(samples), "trainer_state": state}
    # As in ms-swift, whose format rewards expect a thinking block even when thinking is off.
    completions = [sample.empty_thinking + sample.text for sample in samples]
    return function(completions, **accepted(function, keywords, 1))


def _call_reward_model(plugin: Function, samples: Sequence[Sample], columns: Lists, state: Any) -> Any:
    lists = columns | swift_keywords(samples)
    inputs = [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]
    return plugin(**accepted(plugin, {**lists, "inputs": inputs, "trainer_state": state}, 0))


def _call_trl(function: Function, samples: Sequence[Sample], columns: Lists, state: Any) -> Any:
    """As in TRL, a `prompt` column of plain text gives plain text, and conversations give messages."""
    plain = [isinstance(structured(sample.value("prompt")), str) for sample in samples]
    keywords = {name: values for name, values in columns.items() if name not in ("prompt", "completion")} | {
        "prompts": [s.value("prompt") if text else s.row.messages for s, text in zip(samples, plain, strict=True)],
        "completions": [s.text if text else s.reply for s, text in zip(samples, plain, strict=True)],
        "completion_ids": [sample.token_ids for sample in samples],
        "trainer_state": state,
    }
    return function(**accepted(function, keywords, 0))


def _call_verl(function: Function, samples: Sequence[Sample], columns: Lists, state: Any) -> Any:
    """One call a completion, returning a number or an object with a `score`."""

    def arguments(sample: Sample) -> dict[str, Any]:
        judge = structured(sample.value("reward_model"))
        truths = [judge.get("ground_truth") if isinstance(judge, dict) else None, *map(sample.value, TRUTH_COLUMNS)]
        return {
            "data_source": sample.value("data_source") or sample.row.dataset,
            "solution_str": sample.text,
            "ground_truth": next((truth for truth in truths if truth is not None), None),
            "extra_info": structured(sample.value("extra_info")) or {},
        }

    def score(result: Any) -> Any:
        return result.get("score", result) if isinstance(result, dict) else result

    async def awaited(result: Any) -> Any:
        return score(await result)

    results = [function(**accepted(function, arguments(sample), 0)) for sample in samples]
    return [awaited(result) if inspect.isawaitable(result) else score(result) for result in results]


def _supplied_by_verl(columns: set[str]) -> set[str]:
    return {"data_source", "solution_str", "extra_info"} | ({"ground_truth"} if columns & {*TRUTH_COLUMNS} else set())


TRUTH_COLUMNS = ("ground_truth", "solution", "answer")
MS_SWIFT = Style(_call_swift, lambda columns: {*swift_keywords([]), "trainer_state"}, positional=1)
REWARD_MODEL = Style(_call_reward_model, lambda columns: {"inputs", *MS_SWIFT.supplied(columns)})
TRL = Style(_call_trl, lambda columns: {"prompts", "completions", "completion_ids", "trainer_state"})
VERL = Style(_call_verl, _supplied_by_verl)


def style_of(function: Function) -> Style:
    return VERL if "solution_str" in inspect.signature(function).parameters else TRL
