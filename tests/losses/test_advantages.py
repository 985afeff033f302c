import math
import random
from statistics import fmean, stdev

import pytest
import torch

from swiftrl.distributed.mesh import Mesh
from swiftrl.losses.advantages import group_advantages, total_rewards, zero_variance
from swiftrl.losses.masked import discounted_sums
from swiftrl.rollout.collector import add_reward_metrics
from swiftrl.runs.meter import Meter

NAN = math.nan


def test_missing_scores_are_left_out_of_sums_and_statistics():
    scores = torch.tensor([[1, 2], [NAN, 1], [NAN, NAN], [1, 1], [NAN, NAN], [1, 1], [NAN, NAN], [NAN, NAN], [3, NAN]])
    rewards = total_rewards(scores, torch.tensor([1.0, 0.5]))
    assert rewards.tolist() == pytest.approx([2, 0.5, NAN, 1.5, NAN, 1.5, NAN, NAN, 3], nan_ok=True)
    flat = zero_variance(rewards, 3)
    assert flat.tolist() == [False] * 3 + [True] * 6
    add_reward_metrics(meter := Meter(), scores, ["a", "b"], rewards, 3, by_batch=False)
    metrics = meter.take(Mesh())
    assert [metrics.pop(f"rewards/{name}") for name in ("a/mean", "a/std", "b/mean", "b/std")] == pytest.approx(
        [1.5, 1, 1.25, 0.5]
    )
    assert metrics == pytest.approx(
        {"reward": rewards[~rewards.isnan()].mean().item()}
        | {"reward_std": 1.5 / math.sqrt(2) / 3, "frac_reward_zero_std": 2 / 3, "frac_reward_missing": 4 / 9}
    )


def test_the_smallest_difference_keeps_a_group_alive():
    rewards = torch.tensor([0.1, 0.1, 0.1, 0.1 + 1e-7, NAN, NAN])
    assert zero_variance(rewards, 2).tolist() == [True, True, False, False, True, True]


def written_out(rewards, size, estimator, scale):
    """Each completion on its own, with None for a missing reward."""

    def centred(index, leaves_out):
        group = [reward for reward in rewards[index // size * size :][:size] if reward is not None]
        if len(set(group)) < 2:
            return 0, 1
        baseline = (sum(group) - rewards[index]) / (len(group) - 1) if leaves_out else fmean(group)
        return rewards[index] - baseline, stdev(group)

    scored = [index for index, reward in enumerate(rewards) if reward is not None]
    batch = [centred(index, False)[0] if estimator == "reinforce_plus_plus" else rewards[index] for index in scored]
    advantages = [0] * len(rewards)
    for index in scored:
        difference, spread = centred(index, estimator == "rloo")
        advantages[index] = difference / {"group": spread + 1e-4, "batch": stdev(batch) + 1e-4, "none": 1}[scale]
    return advantages


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
@pytest.mark.parametrize("estimator", ["grpo", "rloo", "reinforce_plus_plus"])
def test_advantages_with_missing_and_equal_rewards(estimator, scale):
    for seed in range(20):
        rng = random.Random(seed)
        size = rng.randint(2, 5)
        rewards = [0.1] * size + [0.3, 1.7] + rng.choices([None, 0.1, 0.1, 0.7, -2.0], k=6 * size - 2)
        scores = torch.tensor([[NAN if reward is None else reward] for reward in rewards])
        found = group_advantages(scores, torch.ones(1), size, estimator, scale)
        assert found.tolist() == pytest.approx(written_out(rewards, size, estimator, scale), abs=1e-5)
        assert not found[:size].any()


@pytest.mark.parametrize("length", [1, 2, 7, 64, 300])
@pytest.mark.parametrize("discount", [0, 0.5, 0.95, 1])
def test_discounted_sums(length, discount):
    values = torch.randn(3, length, generator=torch.Generator().manual_seed(length), dtype=torch.double)
    expected = [[sum(discount**k * v for k, v in enumerate(row[t:])) for t in range(length)] for row in values.tolist()]
    torch.testing.assert_close(discounted_sums(values, discount), torch.tensor(expected, dtype=torch.double))
