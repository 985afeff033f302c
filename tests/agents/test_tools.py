"""Tools and environments, as TRL, verl and MCP servers have them, and all the ways in which they fail."""

import json
import pickle
import sys
from pathlib import Path

import pytest

from swiftrl.errors import UserError
from swiftrl.rollout.multi_turn.monitor import EpisodeMonitor
from tests.agents.playing import CALL, QUESTION, TRL_PLUGIN, call, play, write
from tests.conftest import ROOT

FAULTY = '''
    import asyncio, sys, threading, time
    def raises() -> str:
        """Raise."""
        raise KeyError("no such key")
    def exits() -> str:
        """Exit."""
        sys.exit(3)
    def hangs() -> str:
        """Hang."""
        threading.Event().wait()
    async def awaits() -> str:
        """Hang."""
        await asyncio.Event().wait()
    async def blocks() -> str:
        """Hang, and block the event loop."""
        time.sleep(1000)
    async def is_cancelled() -> str:
        """Await what something else has cancelled."""
        future = asyncio.Future()
        future.cancel()
        await future
    def floods() -> str:
        """Flood."""
        return "start " + "x y " * 2**18 + "end"
    TOOLS = [raises, exits, hangs, awaits, blocks, is_cancelled, floods]
'''


@pytest.mark.parametrize(
    ("text", "observation", "counted"),
    [
        (call("raises"), "KeyError: 'no such key'", "failure"),
        (call("is_cancelled"), "was cancelled", "failure"),
        (call("exits"), "SystemExit(3)", "failure"),
        (call("raises", '{"a": 1}'), "unexpected keyword argument 'a'", "failure"),
        (call("missing"), "there is no tool missing. The tools are: raises", "failure"),
        *((call(name), "within the time limit of 0.4 s", "timeout") for name in ("hangs", "awaits", "blocks")),
    ],
)
def test_a_tool_that_fails_gives_an_observation_and_is_counted(text, observation, counted, talking):
    (played,), session = play(talking(), f"--tools {write('t.py', FAULTY)}:TOOLS --tool_timeout 0.4", [text, "yes"])
    assert observation in session.prompt(1) and played.error is None
    assert played.metrics[f"tools/{counted}_frequency"] == played.metrics["tools/call_frequency"] == 1
    assert played.metrics["tools/timeout_frequency"] == (counted == "timeout")


def test_a_megabyte_loses_its_middle(talking):
    flags = f"--tools {write('t.py', FAULTY)}:floods --max_observation_length 40"
    (played,), session = play(talking(), flags, [call("floods"), "yes"])
    result = played.sample.messages[2]["content"]
    assert result.startswith("start x y") and result.endswith("x y end") and "characters left out" in result
    assert len(result) < 200 and result in session.prompt(1)
    assert played.metrics["episodes/shortened_observations"] == 1


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_slow_tool_holds_up_only_its_own_episode(kind, talking):
    """The first episode's call returns only once the second has played three more turns."""
    wait = "opened.wait(20)" if kind == "def" else "await asyncio.to_thread(opened.wait, 20)"
    tools = write("t.py", f'''
        import asyncio, threading
        opened = threading.Event()
        {kind} wait() -> bool:
            """Wait."""
            return {wait}
        def open() -> None:
            """Open."""
            opened.set()
    ''')  # fmt: skip
    quick = [call("none"), call("none"), call("open"), "yes"]
    (slow, _), _ = play(talking(), f"--tools {tools}:wait {tools}:open", [call("wait"), "yes"], quick)
    assert slow.sample.messages[2]["content"] == "True"


def test_an_episode_is_not_charged_for_the_time_that_others_block(talking):
    flags = f"--tools {write('t.py', FAULTY)}:TOOLS {TRL_PLUGIN}:calculator --tool_timeout 0.5 --episode_timeout 1.5"
    (quick, *blocking), _ = play(talking(), flags, [CALL, "yes"], *[[call("blocks"), "no"]] * 3)
    assert (quick.error, quick.sample.messages[2]["content"]) == (None, "3")
    assert [each.metrics["tools/timeout_frequency"] for each in blocking] == [1] * 3


def test_an_environment_stays_in_one_thread(talking):
    environment = write("sql.py", '''
        import sqlite3
        class Sql:
            def reset(self):
                self.database = sqlite3.connect(":memory:")
            def calculator(self, expression: str) -> int:
                """Evaluate.

                Args:
                    expression: Any SQL.
                """
                return self.database.execute(f"select {expression}").fetchone()[0]
            def close(self):
                self.database.close()
    ''')  # fmt: skip
    played, _ = play(talking(), f"--environment {environment}:Sql", [CALL, "yes"], [CALL, "no"])
    assert [(each.error, each.sample.messages[2]["content"]) for each in played] == [(None, "42")] * 2


def test_an_episode_ends_at_its_time_limit(talking):
    flags = f"--tools {write('t.py', FAULTY)}:TOOLS --episode_timeout 0.5"
    (slow, quick), session = play(talking(), flags, [call("awaits")], ["yes"])
    assert "--episode_timeout" in slow.error and slow.metrics["episodes/timeout_ratio"] == 1
    assert not slow.episode.completion and quick.episode.completion and session.ended == [1, 0]


def test_the_last_turns_calls_are_not_run(talking):
    (played,), _ = play(talking(), f"--tools {TRL_PLUGIN}:calculator --max_turns 2", [CALL + "\n" + CALL] * 2)
    names = "num_turns", "tools/call_frequency", "episodes/max_turns_ratio"
    assert [played.metrics[name] for name in names] == [2, 2, 1]


@pytest.mark.parametrize("text", ["", " \n", "<think>a</think>", "<tool_call>\n{'name': \n</tool_call>"])
def test_a_turn_with_neither_a_call_nor_an_answer_is_counted_and_can_be_left_out(text, talking):
    for is_filtered in (False, True):
        flags = f"--tools {TRL_PLUGIN}:calculator --void_turn_filter {is_filtered}"
        (void, sound), _ = play(talking(), flags, [CALL, text], [CALL, "yes"])
        assert (void.metrics["episodes/void_ratio"], sound.metrics["episodes/void_ratio"]) == (1, 0)
        assert bool(void.episode.completion) != is_filtered and sound.episode.completion and not void.error


def test_each_episode_has_an_environment_of_its_own(talking):
    played, session = play(talking(), f"--environment {TRL_PLUGIN}:Counter", [CALL, CALL, "yes"], [CALL, "no"])
    assert "why the cat the mat" in session.prompt(0) and "get_reward" not in session.prompt(0)
    assert [each.sample.infos["total_reward"] for each in played] == [2, 1]
    assert [pickle.loads(pickle.dumps(each.sample)).transcript.environment.calls for each in played] == [2, 1]
    assert len({each.sample.transcript.id for each in played}) == 2


CLOSING = '''
    events = []
    class Closing:
        def reset(self, seed, fault):
            events.append(f"reset {seed}")
            self.fault = fault
            assert fault != "reset"
        def calculator(self, expression: str) -> str:
            """Repeat.

            Args:
                expression: Any text.
            """
            return "x " * 3000 * (self.fault == "overflow")
        def get_reward(self):
            assert self.fault != "reward"
            return 1
        async def close(self):
            events.append("close")
'''


@pytest.mark.parametrize("fault", ["none", "reset", "reward", "overflow", "max_turns", "engine", "interrupt"])
def test_an_environment_is_closed_once_on_every_way_out(fault, talking):
    flags = f"--environment {write('closing.py', CLOSING)}:Closing --max_turns 3 --max_length 1500"
    last = {"engine": RuntimeError("OOM"), "interrupt": KeyboardInterrupt(), "max_turns": CALL}.get(fault, "yes")
    arguments = talking(), flags, [CALL, last, CALL], [CALL, "yes"]
    if isinstance(last, BaseException):
        with pytest.raises(type(last)):
            play(*arguments, row=QUESTION | {"fault": fault})
    else:
        (played, _), _ = play(*arguments, row=QUESTION | {"fault": fault})
        assert bool(played.error) == (fault in ("reset", "reward")) != ("total_reward" in played.sample.infos)
        assert played.episode.truncated == (fault == "overflow")
    assert sorted(sys.modules["closing"].events) == ["close", "close", "reset 7", "reset 7"]


def test_a_row_names_one_of_several_environments(talking):
    flags = f"--environment {TRL_PLUGIN}:Counter {write('closing.py', CLOSING)}:Closing"
    with pytest.raises(UserError, match="needs a column `environment`"):
        play(talking(), flags, ["yes"])
    assert "the mat" in play(talking(), flags, ["yes"], row=QUESTION | {"environment": "Counter"})[1].prompt(0)
    assert "not one of" in play(talking(), flags, ["yes"], row=QUESTION | {"environment": "x"})[0][0].error


def test_the_run_stops_if_most_episodes_fail(talking, capsys):
    flags = f"--environment {write('closing.py', CLOSING)}:Closing"
    (good,), (bad,) = (play(talking(), flags, ["yes"], row=QUESTION | {"fault": f})[0] for f in ("none", "reset"))
    assert "8 of the last 8" in EpisodeMonitor().reason_to_stop([bad] * 8, None)
    monitor = EpisodeMonitor()
    assert [monitor.reason_to_stop([each] * 8, None) for each in (good, good, bad, good, bad)] == [None] * 5
    assert "closing.py:7" in monitor.reason_to_stop([bad] * 8, None)
    assert capsys.readouterr().err.count("left unscored") == 1


VERL_TOOL = """
    from verl.tools.base_tool import BaseTool
    from verl.tools.schemas import OpenAIFunctionToolSchema, ToolResponse
    from verl.utils.rollout_trace import rollout_trace_op

    class Check(BaseTool):
        def __init__(self, config: dict, tool_schema: OpenAIFunctionToolSchema):
            super().__init__(config, tool_schema)
            self.truths = {}
        async def create(self, instance_id=None, **kwargs):
            instance_id, response = await super().create(instance_id)
            self.truths[instance_id] = kwargs["create_kwargs"]["ground_truth"]
            return instance_id, response
        @rollout_trace_op
        async def execute(self, instance_id, parameters, **kwargs):
            is_right = parameters["expression"] == self.truths[instance_id]
            return ToolResponse(text=f"{self.config['word']} {is_right} {len(self.truths)}"), float(is_right), {}
        async def release(self, instance_id, **kwargs):
            del self.truths[instance_id]
"""
VERL_YAML = """
    tools:
      - class_name: checking.Check
        config: {type: native, word: right}
        tool_schema:
          type: function
          function:
            name: calculator
            description: Check an answer.
            parameters:
              type: object
              properties: {expression: {type: string, description: The answer.}}
              required: [expression]
"""
VERL_ROW = {
    "prompt": QUESTION["messages"],
    "agent_name": "tool_agent",
    "extra_info": {"tools_kwargs": {"calculator": {"create_kwargs": {"ground_truth": "6*7"}}}},
}


@pytest.fixture
def verl(monkeypatch):
    write("checking.py", VERL_TOOL)
    yield f"--tool_config_path {write('tools.yaml', VERL_YAML)}"
    for name in [name for name in sys.modules if name.partition(".")[0] == "verl"]:
        del sys.modules[name]


def test_verls_tools_and_columns(verl, talking):
    (played,), session = play(talking(), verl, [CALL, CALL, "yes"], row=VERL_ROW)
    assert [m["content"] for m in played.sample.messages if m["role"] == "tool"] == ["right True 1"] * 2
    assert played.sample.infos == {"num_turns": 3, "tool_rewards": [1.0, 1.0]} and "Check an answer" in session.prompt(
        0
    )
    for change in ({"agent_name": "single_turn_agent"}, {"extra_info": {"tool_selection": ["other"]}}):
        assert "calculator" not in play(talking(), verl, [CALL], row=VERL_ROW | change)[1].prompt(0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tools:\n\t- a", r"cannot be read \(line 2: found character"),
        ("a: 1", "no list `tools`"),
        ("tools: [{class_name: no.Such}]", "No module named"),
    ],
)
def test_a_bad_tool_file_is_refused(text, message, verl, talking):
    write("tools.yaml", text)
    with pytest.raises(UserError, match=message):
        play(talking(), verl, ["yes"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tools calculator", "there is no tool 'calculator'"),
        (f"--tools {TRL_PLUGIN}:calculater", "Did you mean calculator"),
        (f"--tools {TRL_PLUGIN}:checksum", "Give it type hints"),
        (f"--tools {TRL_PLUGIN}:calculator --environment {TRL_PLUGIN}:Counter", "two tools are called calculator"),
        (f"--environment {TRL_PLUGIN}:threading", "raised TypeError"),
        (f"--tools {TRL_PLUGIN}:calculator --gym_env math_env", "Keep one kind"),
        (f"--tools {TRL_PLUGIN}:calculator --truncation_strategy left", "never cut"),
        (f"--tools {TRL_PLUGIN}:calculator --rlhf_type dpo", "a method that samples"),
        ("--mcp_servers missing.json", "is not a file"),
        ("--mcp_servers rows.jsonl", "It should look like"),
        ("--tools python_tests", "needs the column `tests`"),
        ("--multi_turn_scheduler math_tip_tric", "Did you mean math_tip_trick"),
        ("--gym_env math_env --reward_weights 1 2 3", "3 values"),
    ],
)
def test_bad_flags_are_refused_before_any_weights_load(flags, message, talking):
    with pytest.raises(UserError, match=message):
        play(talking(), flags, ["yes"])


@pytest.mark.slow
def test_a_real_mcp_server(talking):
    server = {"command": sys.executable, "args": [str(ROOT / "examples/agents/mcp_server.py")]}
    Path("servers.json").write_text(json.dumps({"mcpServers": {"sums": server}}), encoding="utf-8-sig")
    wrong = call("calculator", '{"expression": "a"}')
    (right, failed), session = play(talking(), "--mcp_servers servers.json", [CALL, "yes"], [wrong, "no"])
    assert right.sample.messages[2]["content"] == "42" and "Evaluate arithmetic" in session.prompt(0)
    assert failed.metrics["tools/failure_frequency"] == 1 and "error" in failed.sample.messages[2]["content"]
    with pytest.raises(UserError, match=r"the MCP server dies\.py did not start"):
        play(talking(), f"--mcp_servers {write('dies.py', 'exit(1)')}", ["yes"])
