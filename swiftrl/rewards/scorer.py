"""Calling the rewards on a batch of completions, and checking what they return."""

import asyncio
import contextlib
import copy
import inspect
import math
import numbers
import traceback
from collections.abc import Awaitable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from swiftrl.errors import OURS, UserError, did_you_mean, located
from swiftrl.redact import redacted
from swiftrl.rewards.build import Reward
from swiftrl.rewards.extras import Extras
from swiftrl.rewards.signature import required
from swiftrl.rewards.styles import REWARD_MODEL, RewardCall, Sample


class RewardError(UserError):
    """`kind` is raised, hung, died or returned. `sample` is the index of the completion at fault, if that is known."""

    def __init__(self, text: str, kind: str, details: str = "", sample: int | None = None) -> None:
        super().__init__(text)
        self.kind, self.details, self.sample = kind, details, sample

    def __reduce__(self) -> tuple[object, ...]:
        return RewardError, (str(self), self.kind, self.details, self.sample)


class Scorer:
    def __init__(self, rewards: list[Reward], columns: Mapping[str, set[str]], concurrency: int = 32) -> None:
        """`columns` maps a name for the training data, and for any validation data, to its column names."""
        self.concurrency = concurrency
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

    @property
    def calls(self) -> list[list[int]]:
        """The indices of the rewards in each call: every synchronous reward alone, and the async ones together."""
        waiting = [index for index, reward in enumerate(self.rewards) if _is_async(reward.function)]
        calls = [[index] for index in range(len(self.rewards)) if index not in waiting]
        return [*calls, waiting] if waiting else calls

    def score(
        self,
        samples: Sequence[Sample],
        trainer_state: object = None,
        indices: Sequence[int] | None = None,
        extras: Extras | None = None,
    ) -> list[list[float]]:
        """Return a list of scores for each reward, or for those at `indices`. NaN means that it gave no score."""
        rewards = self.rewards if indices is None else [self.rewards[index] for index in indices]
        results = []
        for reward in rewards:
            # Copy the samples for each reward, so that no change that one makes is seen by another.
            own = [copy.deepcopy(sample) for sample in samples]
            columns = {keyword: [s.value(column) for s in own] for keyword, column in self.columns.items()}
            with _blaming(reward):
                call = RewardCall(reward.label, own, columns, trainer_state, extras or Extras())
                results.append(reward.style.call(reward.function, call))
        if any(inspect.isawaitable(result) or _is_awaitables(result) for result in results):
            results = self._loop.run(self._await_all(rewards, results))
        return [_checked(reward, result, len(samples)) for reward, result in zip(rewards, results, strict=True)]

    async def _await_all(self, rewards: list[Reward], results: list[Any]) -> list[Any]:
        """Await every call to its end, even if one raises, so that none is still running during the next batch."""
        semaphore = asyncio.Semaphore(self.concurrency)

        async def finish(reward: Reward, result: Any) -> Any:
            if _is_awaitables(result):
                return await together(finish(reward, each) for each in result)
            async with semaphore:
                with _blaming(reward):
                    return await result if inspect.isawaitable(result) else result

        async def together(calls: Iterable[Awaitable[Any]]) -> list[Any]:
            outcomes = await asyncio.gather(*calls, return_exceptions=True)
            for outcome in outcomes:
                if isinstance(outcome, BaseException):
                    raise outcome
            return outcomes

        return await together(map(finish, rewards, results))


def _is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _is_awaitables(result: object) -> bool:
    return isinstance(result, list) and any(map(inspect.isawaitable, result))


@contextlib.contextmanager
def _blaming(reward: Reward) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        if reward.style is REWARD_MODEL and type(error).__name__ == "OutOfMemoryError":
            raise  # the trainer explains an OOM
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(OURS)]
        frames = [frame for frame in frames if frame.filename != contextlib.__file__]
        details = "".join(traceback.format_list(frames[-12:]) + traceback.format_exception_only(error)).rstrip()
        raise RewardError(
            f"the reward {reward.key} raised {located(error)}\n"
            "Fix it, or return None for a completion that it cannot score.",
            "raised", redacted(details),
        ) from None  # fmt: skip


def _checked(reward: Reward, result: object, count: int) -> list[float]:
    def refuse(what: str) -> UserError:
        suggestion = "It must return a list with a number or None for each completion."
        return RewardError(f"the reward {reward.key} returned {what}. {suggestion}", "returned")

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
        if abs(scores[-1]) > 1e30:  # sums of such scores would overflow float32
            raise refuse(f"{scores[-1]} as a score")
    return scores
