"""Groups whose rewards are all equal teach nothing. Here they are replaced, or else the user is told why."""

from collections.abc import Callable

from torch import Tensor

from swiftrl import ranks
from swiftrl.console import notice
from swiftrl.data.encode import Example
from swiftrl.losses.advantages import zero_variance

PATIENCE = 5  # rollouts in a row


def refilled(
    examples: list[Example],
    roll_out: Callable[[int], list[Example]],
    dead: Callable[[list[Example]], Tensor],
    rounds: int,
) -> tuple[list[Example] | None, int]:
    """DAPO's dynamic sampling: this rank's part of a rollout without dead groups, or None, and the rounds it took.

    `roll_out` draws a whole further rollout, and `dead` marks the completions of all ranks.
    """
    size, marks = len(examples), dead(examples).tolist()
    places = [divmod(index, size) for index in range(len(marks))]  # where each is to come from: a rank, and an index
    holes, pool, done = [index for index, is_dead in enumerate(marks) if is_dead], list(examples), 0
    while holes and done < rounds:
        done += 1
        pool += (further := roll_out(done))
        fresh = [index for index, is_dead in enumerate(dead(further).tolist()) if not is_dead]
        for hole, index in zip(holes, fresh, strict=False):
            places[hole] = (index // size, done * size + index % size)
        holes = holes[len(fresh) :]
    if holes:
        return None, done
    if not ranks.several():
        return [pool[index] for _, index in places], done
    return ranks.redistribute(pool, [places[start : start + size] for start in range(0, len(places), size)]), done


class Watch:
    def __init__(self, names: list[str], weights: list[float], group_size: int) -> None:
        self.names, self.weights, self.group_size = names, weights, group_size
        self._streak, self._warned = 0, False

    def see(self, scores: Tensor, dead: Tensor) -> None:
        """`scores` is [completions, rewards]."""
        self._streak = self._streak + 1 if dead.float().mean() > 0.5 else 0
        if self._streak < PATIENCE or self._warned:
            return
        self._warned = True
        columns = zip(self.names, self.weights, scores[dead].T, strict=True)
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
