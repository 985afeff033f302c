"""The ways in which reward functions expect to be called: ms-swift's, TRL's and verl's."""

import inspect
import json
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from swiftrl.agents.interface import Transcript
from swiftrl.data.cells import structured
from swiftrl.data.rows import MEDIA, Message, Row
from swiftrl.rewards.extras import Extras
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
    stripped: str | None = None  # the text without special tokens, if it has any
    transcript: Transcript | None = None  # of a multi-turn episode, whose last reply is `text`
    log_probs: Sequence[float] = ()  # of its tokens, for --logprobs

    def value(self, column: str) -> object:
        return self.row.columns.get(column, self.row.fields.get(column))

    @property
    def prompt(self) -> object:
        """A key that is equal for samples of the same prompt."""
        row = self.row
        return repr(row.messages), (row.file, row.line) if row.fields.keys() & MEDIA else None

    @property
    def prompt_messages(self) -> list[Message]:
        """An environment may have replaced the row's."""
        return self.transcript.messages[: self.transcript.prompt_messages] if self.transcript else self.row.messages

    @property
    def messages(self) -> list[Message]:
        if self.transcript:
            return self.transcript.messages
        return [*self.row.messages, {"role": "assistant", "content": self.text}]

    @property
    def infos(self) -> dict[str, Any]:
        return self.transcript.infos if self.transcript else {}

    @property
    def plain_text(self) -> str:
        """The text without special tokens, as TRL and verl decode it."""
        return self.text if self.stripped is None else self.stripped


@dataclass(frozen=True)
class RewardCall:
    label: str
    samples: Sequence[Sample]
    columns: Lists
    trainer_state: object
    extras: Extras


@dataclass(frozen=True)
class Style:
    call: Callable[[Function, RewardCall], Any]
    supplied: Callable[[set[str]], set[str]]  # the keywords that it adds, given the data's columns
    positional: int = 0  # arguments that are passed by position


def swift_keywords(samples: Sequence[Sample]) -> Lists:
    prompts: dict[object, int] = {}
    return {
        "messages": [sample.messages for sample in samples],
        "is_truncated": [sample.truncated for sample in samples],
        "finish_reason": ["length" if sample.truncated else "stop" for sample in samples],
        "response_token_ids": [sample.token_ids for sample in samples],
        "prompt_id": [f"prompt_{prompts.setdefault(s.prompt, len(prompts))}" for s in samples],
        "request_id": [s.transcript.id if s.transcript else uuid.uuid4().hex for s in samples],
        "rollout_infos": [sample.infos for sample in samples],
        "dataset": [sample.row.dataset for sample in samples],
    }


def _call_swift(function: Function, call: RewardCall) -> Any:
    lists = {**call.columns, **swift_keywords(call.samples)}
    keywords = {**lists, "trainer_state": call.trainer_state}
    if any(sample.transcript for sample in call.samples):
        rows = [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]
        keywords["trajectory_inputs"] = {row["request_id"]: [row] for row in rows}
    # As in ms-swift, whose format rewards expect a thinking block even when thinking is off.
    completions = [sample.empty_thinking + sample.text for sample in call.samples]
    return function(completions, **accepted(function, keywords, 1))


def _call_reward_model(plugin: Function, call: RewardCall) -> Any:
    lists = call.columns | swift_keywords(call.samples)
    inputs = [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]
    return plugin(**accepted(plugin, {**lists, "inputs": inputs, "trainer_state": call.trainer_state}, 0))


def _call_trl(function: Function, call: RewardCall) -> Any:
    """Call as TRL does: a `prompt` column of plain text gives plain text, and conversations give messages."""
    prompts: list[object] = []
    completions: list[object] = []
    environments = [sample.transcript.environment for sample in call.samples if sample.transcript]
    for sample in call.samples:
        if sample.transcript:
            prompts.append(sample.prompt_messages)
            completions.append(sample.messages[len(sample.prompt_messages) :])
            continue
        is_plain = isinstance(structured(sample.value("prompt")), str)
        prompts.append(sample.value("prompt") if is_plain else sample.row.messages)
        completions.append(sample.plain_text if is_plain else [{"role": "assistant", "content": sample.plain_text}])
    keywords = {name: values for name, values in call.columns.items() if name not in ("prompt", "completion")} | {
        "prompts": prompts,
        "completions": completions,
        "completion_ids": [sample.token_ids for sample in call.samples],
        "trainer_state": call.trainer_state,
        "log_metric": call.extras.log_metric,
        "log_extra": call.extras.log_extra,
        **({"environments": environments} if any(each is not None for each in environments) else {}),
    }
    return function(**accepted(function, keywords, 0))


def _verl_arguments(sample: Sample) -> dict[str, Any]:
    column = structured(sample.value("reward_model"))
    truths = [column.get("ground_truth") if isinstance(column, dict) else None, *map(sample.value, TRUTH_COLUMNS)]
    text, extra_info = sample.plain_text, structured(sample.value("extra_info")) or {}
    if sample.transcript:  # verl's rewards read all turns and observations
        text = "\n".join(map(_with_calls, sample.messages[len(sample.prompt_messages) :]))
        extra_info = {**extra_info, **sample.infos}
    return {
        "data_source": sample.value("data_source") or sample.row.dataset,
        "solution_str": text,
        "ground_truth": next((truth for truth in truths if truth is not None), None),
        "extra_info": extra_info,
    }


def _with_calls(message: Message) -> str:
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ()))
    return "\n".join([message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)])


def _verl_score(call: RewardCall, index: int, result: object) -> object:
    """Extract the score from verl's result, which is a number, or a dict with a `score` and values to log."""
    if not isinstance(result, dict) or "score" not in result:
        return result
    call.extras.log_result(call.label, index, result)
    return result["score"]


def _then(result: Any, finish: Function) -> Any:
    """Return `finish(result)`, or an awaitable of it if the result is awaitable."""

    async def awaited() -> Any:
        return finish(await result)

    return awaited() if inspect.isawaitable(result) else finish(result)


def _call_verl(function: Function, call: RewardCall) -> Any:
    """Call the function once for each completion."""
    return [
        _then(function(**accepted(function, _verl_arguments(sample), 0)), partial(_verl_score, call, index))
        for index, sample in enumerate(call.samples)
    ]


def _call_verl_batch(function: Function, call: RewardCall) -> Any:
    """Call the function once for the batch, as verl's batch reward manager does."""

    def scores(results: object) -> object:
        if not isinstance(results, list | tuple):
            return results
        return [_verl_score(call, index, result) for index, result in enumerate(results)]

    each = list(map(_verl_arguments, call.samples))
    keywords = {f"{name}s": [arguments[name] for arguments in each] for name in each[0]}
    return _then(function(**accepted(function, keywords, 0)), scores)


def _supplied_by_verl(columns: set[str]) -> set[str]:
    return {"data_source", "solution_str", "extra_info"} | ({"ground_truth"} if columns & {*TRUTH_COLUMNS} else set())


TRUTH_COLUMNS = ("ground_truth", "solution", "answer")
TRL_KEYWORDS = {"prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra", "environments"}
MS_SWIFT = Style(_call_swift, lambda columns: {*swift_keywords([]), "trainer_state", "trajectory_inputs"}, positional=1)
REWARD_MODEL = Style(_call_reward_model, lambda columns: {"inputs", *MS_SWIFT.supplied(columns)})
TRL = Style(_call_trl, lambda columns: TRL_KEYWORDS)
VERL = Style(_call_verl, _supplied_by_verl)
VERL_BATCH = Style(_call_verl_batch, lambda columns: {f"{name}s" for name in _supplied_by_verl(columns)})


def style_of(function: Function) -> Style:
    parameters = inspect.signature(function).parameters
    return VERL if "solution_str" in parameters else VERL_BATCH if "solution_strs" in parameters else TRL
