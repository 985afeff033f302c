"""A group whose rewards are all equal gives no gradient. Such groups are replaced, or else the user is told why."""

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

from swiftrl.console import notice
from swiftrl.distributed.mesh import Mesh
from swiftrl.losses.advantages import zero_variance

PATIENCE = 5  # rollouts in a row
Item = TypeVar("Item")


def resample(
    first: list[Item],
    draw: Callable[[int], list[Item]],
    is_zero_variance: Callable[[list[Item]], Tensor],
    max_rounds: int,
    mesh: Mesh,
) -> tuple[list[Item] | None, int]:
    """DAPO's dynamic sampling: replace the zero-variance groups of the `first` rollout by groups of further ones.

    `draw` samples a whole further rollout, and `is_zero_variance` marks the completions of all ranks. The result is
    this rank's part, or None if too few groups were found, and the number of further rollouts.
    """
    size, flags = len(first), is_zero_variance(first).tolist()
    origins = [divmod(index, size) for index in range(len(flags))]  # for each slot: a rank, and an index in its pool
    open_slots = [index for index, flag in enumerate(flags) if flag]
    pool = list(first)
    rounds = 0
    while open_slots and rounds < max_rounds:
        rounds += 1
        pool += (further := draw(rounds))
        useful = [index for index, flag in enumerate(is_zero_variance(further).tolist()) if not flag]
        for slot, index in zip(open_slots, useful, strict=False):
            origins[slot] = (index // size, rounds * size + index % size)
        open_slots = open_slots[len(useful) :]
    if open_slots:
        return None, rounds
    return mesh.redistribute(pool, [origins[start : start + size] for start in range(0, len(origins), size)]), rounds


class ZeroVarianceMonitor:
    """Warns once if most groups have had equal rewards for several rollouts, and says what each reward gave."""

    def __init__(self, names: list[str], weights: list[float], group_size: int) -> None:
        self.names = names
        self.weights = weights
        self.group_size = group_size
        self._streak = 0
        self._has_warned = False

    def update(self, scores: Tensor, is_zero_variance: Tensor) -> None:
        """`scores` is [completions, rewards]."""
        self._streak = self._streak + 1 if is_zero_variance.float().mean() > 0.5 else 0
        if self._streak < PATIENCE or self._has_warned:
            return
        self._has_warned = True
        columns = zip(self.names, self.weights, scores[is_zero_variance].T, strict=True)
        causes = [self._cause(name, column.contiguous()) for name, weight, column in columns if weight]
        notice(
            f"for {PATIENCE} rollouts most groups have had equal rewards, and so taught nothing. In those of the last, "
            f"{'; '.join(causes) or 'every weight is 0'}. Check those rewards with --log_completions true, or use "
            "prompts of mixed difficulty, a higher --temperature or --dynamic_sample true."
        )

    def _cause(self, name: str, scores: Tensor) -> str:
        given = scores[~scores.isnan()]
        if not len(given):
            return f"{name} gave no score"
        if not zero_variance(scores, self.group_size).all():
            return f"{name} was cancelled out by another"
        value = given.mode().values
        return f"{name} gave {value:.3g} to {(given == value).float().mean():.0%} of completions"
