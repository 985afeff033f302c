"""Calling the rewards on a batch of completions, in ms-swift's protocol, and checking what they return."""

import asyncio
import copy
import inspect
import math
import numbers
import uuid
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from swiftrl.data.rows import Row
from swiftrl.errors import UserError, located
from swiftrl.rewards.build import Reward, check_columns
from swiftrl.rewards.signature import accepted


@dataclass(frozen=True)
class Sample:
    row: Row
    text: str
    token_ids: list[int]
    truncated: bool


class Scorer:
    def __init__(self, rewards: list[Reward], train: Sequence[Row], validation: Sequence[Row]) -> None:
        self.rewards = rewards
        self.columns: set[str] = set()
        supplied = set(self._keywords([], None))
        for rows, data in ((train, "--dataset"), (validation, "the validation data")):
            columns = {name for row in rows for name in row.columns}
            self.columns |= columns
            if rows:
                check_columns(rewards, columns, supplied, data)
        # One loop for the whole run, since an async HTTP client belongs to the loop that first used it.
        self._loop = asyncio.Runner()

    def score(self, samples: Sequence[Sample], trainer_state: Any = None) -> list[list[float]]:
        """One list a reward, with NaN where the reward gave a completion no score."""
        results = []
        for reward in self.rewards:
            # Built for each reward, so that one cannot change what the next sees.
            keywords = accepted(reward.function, self._keywords(samples, trainer_state))
            with _blaming(reward):
                results.append(reward.function([sample.text for sample in samples], **keywords))
        if any(inspect.isawaitable(result) for result in results):
            results = self._loop.run(self._await_all(results))
        return [_checked(reward, result, len(samples)) for reward, result in zip(self.rewards, results, strict=True)]

    async def _await_all(self, results: list[Any]) -> list[Any]:
        async def finish(reward: Reward, result: Any) -> Any:
            with _blaming(reward):
                return await result if isinstance(result, Awaitable) else result

        return await asyncio.gather(*map(finish, self.rewards, results))

    def _keywords(self, samples: Sequence[Sample], trainer_state: Any) -> dict[str, Any]:
        prompts: dict[str, int] = {}
        lists: dict[str, Any] = {name: [sample.row.written.get(name) for sample in samples] for name in self.columns}
        lists |= {
            "messages": [[*s.row.messages, {"role": "assistant", "content": s.text}] for s in samples],
            "is_truncated": [sample.truncated for sample in samples],
            "finish_reason": ["length" if sample.truncated else "stop" for sample in samples],
            "response_token_ids": [sample.token_ids for sample in samples],
            "prompt_id": [f"prompt_{prompts.setdefault(repr(s.row.messages), len(prompts))}" for s in samples],
            "request_id": [uuid.uuid4().hex for _ in samples],
            "rollout_infos": [{} for _ in samples],
            "dataset": [sample.row.file for sample in samples],
        }
        copies = {name: [copy.deepcopy(value) for value in values] for name, values in lists.items()}
        return copies | {"trainer_state": trainer_state}


@contextmanager
def _blaming(reward: Reward) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UserError(
            f"the reward {reward.key} raised {located(error)}\n"
            "Mend it, or return None for a completion that it cannot score."
        ) from None


def _checked(reward: Reward, result: Any, count: int) -> list[float]:
    def refuse(what: str) -> UserError:
        return UserError(
            f"the reward {reward.key} returned {what}. It must return a list with a number or None for each completion."
        )

    values = result.tolist() if hasattr(result, "tolist") else result  # arrays and tensors
    if not isinstance(values, list | tuple):
        raise refuse("None" if values is None else f"a {type(values).__name__}")
    if len(values) != count:
        raise refuse(f"{len(values)} values for {count} completions")
    scores = []
    for value in values:
        value = value.tolist() if hasattr(value, "tolist") else value
        if value is not None and not isinstance(value, numbers.Real):
            raise refuse(f"{value!r:.60}, a {type(value).__name__}, as a score")
        scores.append(math.nan if value is None else float(value))
        if abs(scores[-1]) > 1e30:  # float32 could not hold its sums
            raise refuse(f"{scores[-1]} as a score")
    return scores
