"""Calling the rewards on a batch of completions, and checking what they return."""

import asyncio
import copy
import inspect
import math
import numbers
from collections.abc import Awaitable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from swiftrl.errors import UserError, did_you_mean, located
from swiftrl.rewards.build import Reward
from swiftrl.rewards.signature import required
from swiftrl.rewards.styles import Sample


class Scorer:
    def __init__(self, rewards: list[Reward], columns: Mapping[str, set[str]]) -> None:
        """`columns` has the columns of the training data and of any validation data, under those data's names."""
        self.rewards = rewards
        self.columns = {name: name for names in columns.values() for name in names}  # keyword: column
        for reward in rewards:
            for data, names in columns.items():
                self._match_columns(reward, names, data)
        # One loop for the whole run, since an async HTTP client belongs to the loop that first used it.
        self._loop = asyncio.Runner()

    def _match_columns(self, reward: Reward, columns: set[str], data: str) -> None:
        supplied = reward.style.supplied(columns)
        for name in required(reward.function, reward.style.positional):
            if name in supplied or name in columns:
                continue
            self.columns[name] = next((column for column in columns if column.lower() == name.lower()), "")
            if not self.columns[name]:
                raise UserError(
                    f"the reward {reward.key} needs the column `{name}`, and {data} has "
                    f"{'only: ' + ', '.join(sorted(columns)) if columns else 'none but `messages`'}."
                    f"{did_you_mean(name, columns)}\nAdd the column, rename one with --columns, "
                    "or give the parameter a default."
                )

    def score(self, samples: Sequence[Sample], trainer_state: Any = None) -> list[list[float]]:
        """One list a reward, with NaN where the reward gave a completion no score."""
        results = []
        for reward in self.rewards:
            # Copied for each reward and completion, so that no change that one makes is seen by another.
            own = [copy.deepcopy(sample) for sample in samples]
            columns = {keyword: [s.value(column) for s in own] for keyword, column in self.columns.items()}
            with _blaming(reward):
                results.append(reward.style.call(reward.function, own, columns, trainer_state))
        if any(inspect.isawaitable(result) for result in results):
            results = self._loop.run(self._await_all(results))
        return [_checked(reward, result, len(samples)) for reward, result in zip(self.rewards, results, strict=True)]

    async def _await_all(self, results: list[Any]) -> list[Any]:
        async def finish(reward: Reward, result: Any) -> Any:
            with _blaming(reward):
                return await result if isinstance(result, Awaitable) else result

        return await asyncio.gather(*map(finish, self.rewards, results))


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
