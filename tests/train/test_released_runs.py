"""Checkpoints of format version 1 resume, and two ranks under ZeRO-3 compute what the released version did."""

import json
import tarfile
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from tests.running import each, on_ranks
from tests.train.released_runs import REPEATED_ON_TWO_RANKS, RESUMED, trained


@pytest.fixture
def expected(tmp_path):
    with tarfile.open(Path(__file__).with_name("released_runs.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return json.loads((tmp_path / "results.json").read_text())


def resumed(name):
    return trained(name, f"--resume_from_checkpoint {name}/checkpoint-1 --output_dir resumed-{name}")


def resumed_with_the_released_balance(name):
    """A row's dropout mask depends on which rank trains it, so each row goes where the released version put it."""
    second = [[(0, 0), (1, 1)], [(0, 1), (1, 0)]]
    third = [[(0, 0), (0, 1), (0, 3), (1, 3)], [(0, 2), (1, 0), (1, 1), (1, 2)]]
    with patch("swiftrl.train.step.balance", side_effect=[second, third]):
        return resumed(name)


def assert_same(got, expected, name):
    for key in ("losses", "gradient_norms"):
        assert got[key] == pytest.approx(expected[key], rel=1e-5, abs=1e-5), (name, key)
    assert min(expected["gradient_norms"]) > 1e-3, name
    torch.testing.assert_close(got["weights"], expected["weights"], rtol=0, atol=1e-5, msg=name)


@pytest.mark.parametrize("name", RESUMED)
def test_a_released_checkpoint_reaches_the_weights_that_it_would_have(name, expected):
    assert json.loads(Path(name, "checkpoint-1/checkpoint.json").read_text())["format_version"] == 1
    if name.startswith(("grpo", "ppo")):
        assert torch.load(f"{name}/checkpoint-1/carried/rank0.pt")["state"]["rollout"]
    assert_same(resumed(name), expected[name], name)


def test_two_ranks_under_zero3(expected, tmp_path):
    cases = [(resumed_with_the_released_balance, "sft-zero3"), (resumed, "grpo-zero3")]
    cases += [(trained, name) for name in REPEATED_ON_TWO_RANKS]
    (results, _), _ = on_ranks(each, cases, tmp_path)
    for (_, name), got in zip(cases, results, strict=True):
        assert_same(got, expected[name], name)
