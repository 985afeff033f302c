"""Rewards that come with agents: the environment's own, and unit tests on model-written code."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from swiftrl.agents.python_code import UnitTests, code_in
from swiftrl.errors import require
from swiftrl.rewards.registry import ORM, orms
from swiftrl.sandbox import Sandbox


def gym_reward(completions: list[str], rollout_infos: list[dict[str, Any]]) -> list[float | None]:
    return [infos.get("total_reward") for infos in rollout_infos]


class PythonTests(ORM):
    """1 if the completion's code passes all of the row's tests, else 0. None if the row has no tests."""

    def __init__(self, args: Any, **kwargs: object) -> None:
        super().__init__(args)
        self.sandbox = Sandbox(args.sandbox_timeout, args.sandbox_memory)
        self.sandbox.check()

    def __call__(self, completions: list[str], **columns: Any) -> list[float | None]:
        lists = {name: values for name, values in columns.items() if isinstance(values, list)}
        require(lists.keys() & {"tests", "test_list", "test"}, "the data has no column `tests`, `test_list` or `test`")

        def score(index: int) -> float | None:
            tests = UnitTests.of({name: values[index] for name, values in lists.items()})
            return float(tests.first_failure(code_in(completions[index]), self.sandbox) is None) if tests else None

        with ThreadPoolExecutor() as threads:
            return list(threads.map(score, range(len(completions))))


orms["python_tests"] = PythonTests
