"""Plugin files, from loading to scores."""

import math
import re
import sys
import textwrap

import pytest

from swiftrl.data.rows import Row
from swiftrl.errors import UserError
from swiftrl.options.parser import parse
from swiftrl.plugins.loader import load_plugins
from swiftrl.rewards.build import build_rewards, check_names
from swiftrl.rewards.scorer import Sample, Scorer
from tests import tiny

ROWS = [
    Row("a.jsonl", 1, {"solution": 7, "meta": {"x": [1]}}, tiny.chat("first")),
    Row("b.jsonl", 1, {"solution": "seven"}, tiny.chat("second")),
]
SAMPLES = [Sample(ROWS[0], "aa", [5, 1], False), Sample(ROWS[0], "b", [6], True), Sample(ROWS[1], "", [1], False)]


@pytest.fixture
def scorer(tmp_path):
    def scorer(source, names="mine", file="plugin.py"):
        (tmp_path / file).write_text("from swiftrl.rewards import reward\n" + textwrap.dedent(source))
        load_plugins([file])
        line = f"rlhf --rlhf_type grpo --model m --dataset d --per_device_train_batch_size 8 --reward_funcs {names}"
        options = parse(line.split())
        check_names(options.reward_funcs)
        return Scorer(build_rewards(options, "the tokenizer"), ROWS, [])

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
        ("@reward\ndef mine(completions, **kw):\n return kw['answer']", "needs the column `answer`"),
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
