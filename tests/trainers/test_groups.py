import math

import pytest
import torch

from swiftrl.trainers import groups

NAN = math.nan


def test_missing_scores_are_left_out_of_sums_and_statistics():
    scores = torch.tensor([[1, 2], [NAN, 1], [NAN, NAN], [1, 1], [NAN, NAN], [1, 1], [NAN, NAN], [NAN, NAN], [3, NAN]])
    rewards = groups.total_rewards(scores, torch.tensor([1.0, 0.5]))
    assert rewards.tolist() == pytest.approx([2, 0.5, NAN, 1.5, NAN, 1.5, NAN, NAN, 3], nan_ok=True)
    dead = groups.dead_completions(rewards, 3)
    assert dead.tolist() == [False] * 3 + [True] * 6
    assert groups.reward_metrics(rewards, dead, 3) == pytest.approx(
        {"reward": rewards[~rewards.isnan()].mean().item()}
        | {"reward_std": 1.5 / math.sqrt(2) / 3, "frac_reward_zero_std": 2 / 3, "frac_reward_missing": 4 / 9}
    )


def test_the_smallest_difference_keeps_a_group_alive():
    rewards = torch.tensor([0.1, 0.1, 0.1, 0.1 + 1e-7, NAN, NAN])
    assert groups.dead_completions(rewards, 2).tolist() == [True, True, False, False, True, True]
