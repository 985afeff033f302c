import math
from types import SimpleNamespace

import pytest

from swiftrl.errors import UserError
from swiftrl.rewards import orms
from swiftrl.rewards.plugins import load_plugins
from tests.conftest import ROOT


@pytest.mark.parametrize(
    ("completion", "solution", "expected"),
    [
        (r"So it is \boxed{\frac{1}{2}}.", "0.5", 1),
        (r"\boxed{3}", r"We add and get $\boxed{3}$.", 1),
        (r"\boxed{4}", 3, 0),
        ("<think>3</think><answer> 12 </answer>", "<answer>12</answer>", 1),
        ("<answer>1</answer><answer>2</answer>", "2", 0),
        ("Perhaps 3", "3", 0),
        (r"\boxed{3}", "", None),
        ("", "3", 0),
        (r"\boxed{3}", None, None),
    ],
)
def test_accuracy(completion, solution, expected):
    assert orms["accuracy"]()([completion], solution=[solution]) == [expected]


def test_format():
    good = ["<think>a\nb</think>\n <answer>c\nd</answer>", "<think></think><answer></answer>"]
    bad = [" " + good[0], good[0] + "\n", "<think>a</think>so<answer>c</answer>", "<answer>c</answer>", ""]
    assert orms["format"]()(good + bad) == [1, 1, 0, 0, 0, 0, 0]


def test_cosine():
    args = SimpleNamespace(
        cosine_min_len_value_correct=1.0, cosine_max_len_value_correct=0.5, cosine_min_len_value_wrong=-0.5,
        cosine_max_len_value_wrong=0.0, cosine_max_len=8,
    )  # fmt: skip
    ids = [[0] * length for length in (0, 2, 8)] * 2
    values = orms["cosine"](args)([r"\boxed{1}"] * 6, solution=["1"] * 3 + ["2"] * 3, response_token_ids=ids)
    quarter = (1 - math.sqrt(0.5)) / 4
    assert values == pytest.approx([1, 1 - quarter, 0.5, -0.5, quarter - 0.5, 0])


def test_repetition():
    reward = orms["repetition"](SimpleNamespace(repetition_n_grams=2, repetition_max_penalty=-2.0))
    assert reward(["a b c", "A b a B a", "a", ""]) == [0, -1, 0, 0]


def test_soft_overlong():
    reward = orms["soft_overlong"](SimpleNamespace(soft_max_length=10, soft_cache_length=4))
    assert reward([""] * 4, response_token_ids=[[0] * n for n in (6, 7, 10, 12)]) == [0, -0.25, -1, -1.5]
    with pytest.raises(UserError, match="--soft_cache_length"):
        orms["soft_overlong"](SimpleNamespace(soft_max_length=10, soft_cache_length=None))


def test_the_gsm8k_plugin():
    load_plugins([str(ROOT / "plugins" / "gsm8k.py")])
    completions = ["so\n#### 1,200", r"\boxed{\$1200.00}", "#### 1200 #### 3", "1200", "#### 12000", "#### -1200 eggs"]
    for solution in ("600*2 = 1,200\n#### 1,200", 1200):
        assert orms["gsm8k_accuracy"]()(completions, [solution] * 6) == [1, 1, 0, 0, 0, 0]
    assert orms["gsm8k_accuracy"]()(["#### 1"], [None]) == [None]
    assert orms["gsm8k_format"]()(completions) == [1, 0, 0, 0, 1, 0]


def test_the_demos_reward_pays_little_for_hedging():
    load_plugins([str(ROOT / "plugins" / "short_answer.py")])
    completions = ["Oslo.", "It is Oslo", "Oslo Lima Cairo Rome", "Oslo Oslo Oslo", "Lima", ""]
    assert orms["short_answer"]()(completions, ["Oslo"] * 6) == [1, 0.5, 0.4, 0.5, 0, 0]


def test_the_counting_plugin():
    load_plugins([str(ROOT / "plugins" / "counting.py")])
    completions = ["3.", "There are Three.", "3, or three", "2 or 3", "13", "3.5", "none", "1, 2 <answer>3</answer>"]
    assert orms["count"]()(completions, [3] * 8) == [1, 1, 1, 0, 0, 0, 0, 1]
    assert orms["count"]()(["3", "3"], ["<answer> 3 </answer>", None]) == [1, None]


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        ("<|box_start|>(0,0),(10,10)<|box_end|> and [(20,20),(40,40)]", 1),
        ('{"bbox_2d": [0, 0, 10, 5]}', 0.25),
        ("[0, 0, 10, 10] [0, 0, 10, 10] [0, 0, 10, 10] [0, 0, 10, 10]", 0.25),
        ("[0, 0, 10, 10] <answer>[10, 10, 0, 0]</answer>", 0),
        ("a cat", 0),
    ],
)
def test_the_box_plugin(completion, expected):
    load_plugins([str(ROOT / "plugins" / "box_overlap.py")])
    objects = {"scaled_bbox": [[0, 0, 10, 10], [20, 20, 40, 40]]}
    assert orms["box_iou"]()([completion] * 2, [objects, None]) == [pytest.approx(expected), None]


def test_math_takes_the_last_box_alone():
    assert orms["math"]()([r"\boxed{1}, no: \boxed{2}", "<answer>2</answer>"], ["2", "2"]) == [1, 0]


def test_react_format():
    texts = [
        "<think>a</think>\nAction: go\nAction Input: {}",
        "<think>a</think>Action: go",
        "Action: a\nAction Input: b",
    ]
    assert orms["react_format"]()(texts) == [1, 0, 0]


@pytest.mark.parametrize(
    ("given", "wanted", "expected"),
    [
        ('Action: old\nAction Input: 1\nAction: f\nAction Input: {"b": 2, "a": 1}', '{"a": 1, "b": 2}', 1),
        ('Action: f\nAction Input: {"a": 1}', '{"a": 2}', 0),
        ('Action: g\nAction Input: {"a": 1}', '{"a": 1}', 0),
        ("Action: f\nAction Input: a x b y", "a b c d e f g h i j k l m n o p", 1),  # F = 4/20
        ("Action: f\nAction Input: b x a y", "a b c d e f g h i j k l m n o p", 0),
        ("no call", "x", 0),
    ],
)
def test_toolbench(given, wanted, expected):
    assert orms["toolbench"]()([given], [f"Action: f\nAction Input: {wanted}"]) == [expected]
