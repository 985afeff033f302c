"""Running model-written Python in the sandbox: alone, and against a row's unit tests."""

import asyncio
import re
import secrets
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from swiftrl.agents.interface import Conversation
from swiftrl.agents.tools import Tool, ToolFailed
from swiftrl.data.cells import structured
from swiftrl.errors import require
from swiftrl.sandbox import Result, Sandbox

TEST_COLUMNS = ("tests", "test_list", "test")
FENCED = re.compile(r"(?ms)^[ \t]*```(\w*)[^\n]*\n(.*?)^[ \t]*```")
DESCRIPTIONS = {
    "python": "Run a Python program, and return what it prints. Nothing is kept between calls.",
    "python_tests": "Run the task's unit tests on a Python program, and return the first failure.",
}


def code_in(text: str) -> str:
    """After any reasoning: the last Python block, or else the last block without a language, or else all the text."""
    answer = text.rpartition("</think>")[2]
    blocks = {"py" if name.lower().startswith("py") else name: code for name, code in FENCED.findall(answer)}
    return textwrap.dedent(blocks.get("py", blocks.get("", answer)))


@dataclass(frozen=True)
class UnitTests:
    asserts: list[str]  # code that runs after the program
    cases: list[tuple[str, str]]  # a standard input, and the output that it must give

    @classmethod
    def of(cls, columns: Mapping[str, Any]) -> "UnitTests | None":
        """`tests` is ours, `test_list` with its set-up is MBPP's, and `test` with `entry_point` is HumanEval's."""
        given = next((structured(columns[name]) for name in TEST_COLUMNS if columns.get(name)), None)
        tests = [structured(each) for each in (given if isinstance(given, list) else [given]) if each]
        asserts = [each for each in tests if isinstance(each, str) and each.strip()]
        is_case = [isinstance(each, dict) and each.get("output") is not None for each in tests]
        cases = [
            (str(each.get("input") or ""), str(each["output"])) for each, ok in zip(tests, is_case, strict=True) if ok
        ]
        if not tests or len(asserts) + len(cases) < len(tests):
            return None
        if asserts:
            set_up = [*(structured(columns.get("test_imports")) or []), columns.get("test_setup_code") or ""]
            asserts = set_up + asserts
        if columns.get("entry_point") and any("def check(" in code for code in asserts):
            asserts.append(f"check({columns['entry_point']})")
        return cls(asserts, cases)

    def first_failure(self, code: str, sandbox: Sandbox) -> str | None:
        """None if all tests pass."""
        if self.asserts:
            # The exit code proves nothing, since the program could exit before the tests.
            passed = secrets.token_hex(16)
            result = sandbox.run("\n".join([code, *self.asserts, f"__import__('os').write(1, b'{passed}')"]))
            if result.code != 0 or passed not in result.output:
                return _problem(result, sandbox) or "The program ended before the tests had run."
        for given, expected in self.cases:
            result = sandbox.run(code, given)
            if result.code != 0:
                return _problem(result, sandbox)
            if _lines(result.output) != _lines(expected):
                return f"For the input {given!r} it printed {result.output!r}, and not {expected!r}."
        return None


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().splitlines()]


def _problem(result: Result, sandbox: Sandbox) -> str:
    if result.code is None:
        return f"The program did not end within {sandbox.seconds:g} s."
    return (result.errors.strip() or f"The program ended with the exit code {result.code}.") if result.code else ""


def sandbox_tool(name: str, sandbox: Sandbox) -> Tool:
    async def run(arguments: dict[str, Any], conversation: Conversation) -> str:
        if not isinstance(arguments.get("code"), str):
            raise ToolFailed("give the program as the string `code`")
        code = code_in(arguments["code"])
        # The sandbox has its own time limit, which does not count the wait for a free core.
        if name == "python":
            result = await asyncio.to_thread(sandbox.run, code)
            if result.code is None:
                raise TimeoutError(_problem(result, sandbox))
            return result.output + _problem(result, sandbox)
        tests = UnitTests.of(conversation.row.columns)
        require(tests, "this task has no tests")
        assert tests
        return await asyncio.to_thread(tests.first_failure, code, sandbox) or "All tests passed."

    code = {"code": {"type": "string", "description": "The whole program."}}
    parameters = {"type": "object", "properties": code, "required": ["code"]}
    function = {"name": name, "description": DESCRIPTIONS[name], "parameters": parameters}
    return Tool({"type": "function", "function": function}, run)
