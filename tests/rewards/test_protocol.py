"""Plugin files, from loading to scores."""

import math
import re
import sys
import textwrap

import pytest

from swiftrl.data.rows import Row
from swiftrl.errors import UserError
from swiftrl.options.parser import parse
from swiftrl.rewards.build import build_rewards, check_names
from swiftrl.rewards.plugins import load_plugins
from swiftrl.rewards.scorer import Scorer
from swiftrl.rewards.styles import Sample
from tests import tiny

ROWS = [
    Row("a.jsonl", 1, {"solution": 7, "meta": {"x": [1]}}, tiny.chat("first")),
    Row("b.jsonl", 1, {"solution": "seven"}, tiny.chat("second"), dataset="b.jsonl"),
]
SAMPLES = [Sample(ROWS[0], "aa", [5, 1], False), Sample(ROWS[0], "b", [6], True), Sample(ROWS[1], "", [1], False)]


@pytest.fixture
def scorer(tmp_path):
    def scorer(source, names="mine", file="plugin.py", columns=("solution", "meta")):
        (tmp_path / file).write_text("from swiftrl.rewards import reward\n" + textwrap.dedent(source))
        load_plugins([file])
        line = f"rlhf --rlhf_type grpo --model m --dataset d --per_device_train_batch_size 8 --reward_funcs {names}"
        options = parse(line.split())
        check_names(options)
        return Scorer(build_rewards(options, "the tokenizer"), {"--dataset": set(columns)})

    return scorer


@pytest.mark.parametrize(
    "module", ["swiftrl.rewards", "swift.rewards", "swift.rewards.orm", "swift.plugin", "swift.plugin.orm"]
)
def test_every_import_name_reaches_one_registry(module, scorer):
    built = scorer(f"""
        from {module} import ORM, AsyncORM, orms
        class Length(ORM):
            def __call__(self, completions, **kwargs):
                return [len(text) * self.args.num_generations for text in completions]
        orms["mine"] = Length
    """)
    assert built.score(SAMPLES) == [[16, 8, 0]]
    assert built.rewards[0].label == "Length"


def test_a_plugin_may_change_its_own_args(scorer):
    built = scorer("""
        from swift.rewards import ORM, orms
        class Length(ORM):
            def __call__(self, completions, **kwargs):
                self.args.num_generations = self.args.world_size + 2
                return [len(text) * self.args.num_generations for text in completions]
        orms["mine"] = Length
    """)
    assert built.score(SAMPLES) == [[6, 3, 0]]


def test_constructors_of_both_generations(scorer):
    source = """
        from swift.plugin import ORM, orms
        class Bare(ORM):
            def __init__(self):
                self.value = 1
            def __call__(self, completions):
                return [self.value] * len(completions)
        class ByName(Bare):
            def __init__(self, tokenizer, soft_max_length, other=3):
                self.value = len(tokenizer) + soft_max_length + other
        class Open(Bare):
            def __init__(self, **kwargs):
                self.value = kwargs["args"].beta
        orms.update(a=Bare, b=ByName, c=Open, d=lambda args: Bare(), e=lambda completions: [9] * 3)
    """
    assert [scores[0] for scores in scorer(source, "a b c d e").score(SAMPLES)] == [1, 13 + 512 + 3, 0.04, 1, 9]


def test_keywords(scorer):
    built = scorer("""
        seen = {}
        @reward("mine")
        def spy(completions, **kwargs):
            seen.update(kwargs)
            kwargs["meta"][0]["x"].append(2)
            return [None, True, 2.5]
    """)
    (scores,) = built.score(SAMPLES, "state")
    seen = sys.modules["plugin"].seen
    assert math.isnan(scores[0])
    assert scores[1:] == [1, 2.5]
    assert seen["solution"] == [7, 7, "seven"]
    assert seen["meta"][1:] == [{"x": [1]}, None]
    assert seen["messages"][1] == tiny.chat("first", "b")
    assert (seen["is_truncated"], seen["finish_reason"]) == ([False, True, False], ["stop", "length", "stop"])
    assert seen["response_token_ids"] == [[5, 1], [6], [1]]
    assert seen["prompt_id"] == ["prompt_0", "prompt_0", "prompt_1"]
    assert (seen["dataset"][2], seen["trainer_state"], len(set(seen["request_id"]))) == ("b.jsonl", "state", 3)


def test_async_rewards_are_awaited_together(scorer):
    source = """
        import asyncio, numpy, torch
        from swift.rewards import AsyncORM, orms
        meeting = asyncio.Barrier(2)
        class Judge(AsyncORM):
            async def __call__(self, completions, **kwargs):
                await asyncio.wait_for(meeting.wait(), 20)
                return numpy.arange(3)
        orms["judge"] = Judge
        @reward
        async def other(completions):
            await asyncio.wait_for(meeting.wait(), 20)
            return list(torch.ones(3))
    """
    built = scorer(source, "judge format other")
    for _ in range(2):
        assert built.score(SAMPLES) == [[0, 1, 2], [0, 0, 0], [1, 1, 1]]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("[1.0]", "1 values for 3 completions"),
        ("1.0", "a float"),
        ("None", "returned None"),
        ("['1', 1, 1]", "'1', a str"),
        ("[[1], [1], [1]]", "a list, as a score"),
        ("[1, 1, float('inf')]", "inf as a score"),
        ("[1 / 0]", "plugin.py:3: def mine"),
    ],
)
def test_a_bad_result_names_the_reward(result, message, scorer):
    with pytest.raises(UserError, match=rf"(?s)the reward mine .*{re.escape(message)}"):
        scorer(f"@reward\ndef mine(completions): return {result}").score(SAMPLES)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "@reward\ndef mine(completions, solutions): pass",
            "`solutions`, and --dataset has only: meta, solution. Did you",
        ),
        ("import sys\nsys.exit(0)", "plugin.py raised SystemExit"),
        ("@reward\ndef mien(completions): pass", "Did you mean mien?"),
        ("@reward\ndef mine(): pass", "takes no completions"),
        ("@reward\nclass mine:\n def __init__(self, key): pass", "could not be created"),
        ("def broken(:", "plugin.py:2"),
        ("import absent_package", "Install what it imports"),
        ("x = {}['k']", "plugin.py:2: x = {}['k']"),
    ],
)
def test_mistakes_show_before_any_call(source, message, scorer):
    with pytest.raises(UserError, match=re.escape(message)):
        scorer(source)


def test_a_guarded_column_is_not_demanded(scorer):
    built = scorer("""
        @reward
        def mine(completions, hint=None, **kwargs):
            if hint:
                return kwargs["one"]
            if "two" not in kwargs:
                return [0, 0, 0]
            return kwargs["two"]
    """)
    assert built.score(SAMPLES) == [[0, 0, 0]]


def test_a_plugin_imports_its_neighbours_and_hides_no_module(scorer, tmp_path):
    (tmp_path / "neighbour.py").write_text("VALUE = 4")
    source = "import neighbour, random\n@reward\ndef mine(completions): return [random.choice([neighbour.VALUE])] * 3"
    assert scorer(source, file="random.py").score(SAMPLES) == [[4, 4, 4]]


def test_a_column_in_another_letter_case_serves(scorer):
    built = scorer("@reward\ndef mine(completions, level): return level", columns=["Level"])
    assert built.score([Sample(Row("", 1, {"Level": 3}, []), "", [], False)]) == [[3]]


def test_a_trl_function_gets_messages_or_text_as_trl_would_give_them(scorer):
    source = """
        calls = []
        def mine(prompts, completions, completion_ids, solution, **kwargs):
            calls.append((prompts, completions, completion_ids, solution))
            return [1, 2]
    """
    plain = Sample(Row("", 1, {"prompt": "2+2="}, tiny.chat("2+2=")), "4", [9], False)
    assert scorer(source, "plugin.py:mine").score([SAMPLES[0], plain]) == [[1, 2]]
    completion = [{"role": "assistant", "content": "aa"}]
    assert sys.modules["plugin"].calls == [([tiny.chat("first"), "2+2="], [completion, "4"], [[5, 1], [9]], [7, None])]


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_verl_function_is_called_once_a_completion(kind, scorer):
    source = f"""
        {kind} compute_score(data_source, solution_str, ground_truth, extra_info=None):
            assert data_source == "gsm8k"
            return {{"score": extra_info["index"], "acc": True}} if solution_str == ground_truth else -1
    """
    columns = {
        "data_source": "gsm8k",
        "reward_model": {"ground_truth": "72"},
        "extra_info": {"index": 5},
        "solution": "x",
    }
    samples = [Sample(Row("", 1, columns, []), text, [], False) for text in ("72", "7")]
    assert scorer(source, "plugin.py:compute_score", columns=columns).score(samples) == [[5, -1]]
    with pytest.raises(UserError, match="needs the column `ground_truth`"):
        scorer(source, "plugin.py:compute_score", columns=["data_source"])
    with pytest.raises(UserError, match="Did you mean compute_score"):
        scorer(source, "plugin.py:compute_scor")


IMPORTS = {
    "4.x": """
        from swift import get_logger
        from swift.infer_engine import InferRequest, RequestConfig, TransformersEngine as Engine
        from swift.infer_engine.protocol import ChatCompletionResponse, ChatCompletionResponseChoice
        from swift.infer_engine.protocol import RolloutInferRequest, RolloutOutput
        from swift.rewards import ORM, AsyncORM, orms, rm_plugins
        from swift.rewards.orm import MathAccuracy, Format, ReActFormat, ReactORM, MathORM
        from swift.rewards.rm_plugin import DefaultRMPlugin
        from swift.rollout.gym_env import Env, envs
        from swift.rollout.multi_turn import MultiTurnScheduler, multi_turns
        from swift.template import Template
        from swift.utils import get_logger, to_device
    """,
    "3.x": """
        from swift.llm import PtEngine as Engine, RequestConfig, RolloutInferRequest, Template, to_device
        from swift.llm.infer.protocol import ChatCompletionResponse, ChatCompletionResponseChoice
        from swift.plugin import ORM, orms, rm_plugins
        from swift.plugin.context_manager import ContextManager, context_managers
        from swift.plugin.env import Env, envs
        from swift.plugin.multi_turn import MultiTurnScheduler, multi_turns
        from swift.plugin.rm_plugin import DefaultRMPlugin
        from swift.utils import get_logger
    """,
}


@pytest.mark.parametrize("generation", IMPORTS)
def test_a_reward_appended_to_a_stock_plugin_runs(generation, scorer, capsys):
    source = (
        IMPORTS[generation]
        + """
        from typing import List, Union
        logger = get_logger()
        class Scheduler(MultiTurnScheduler):
            def step(self, request: RolloutInferRequest, choice: Union[ChatCompletionResponseChoice, None]): ...
        class Game(Env): ...
        class Judge(DefaultRMPlugin): ...
        multi_turns["s"], envs["g"] = Scheduler, Game
        CONFIG = RequestConfig(max_tokens=8)
        class Mine(ORM):
            def __call__(self, completions, **kwargs) -> List[float]:
                for _ in completions:
                    logger.warning_once("said once")
                return [CONFIG.max_tokens] * len(completions)
        class Asks(ORM):
            def __init__(self):
                self.engine = Engine("judge")
        orms.update(mine=Mine, asks=Asks)
    """
    )
    sys.modules.pop("swift", None)  # so that the logger writes to this test's stream
    assert scorer(source).score(SAMPLES) == [[8, 8, 8]]
    assert capsys.readouterr().err.count("said once") == 1
    with pytest.raises(UserError, match="Engine can be imported and subclassed, but swiftrl does not implement it"):
        scorer(source, "asks")
