"""A sampled completion or a multi-turn episode, with all that training learns about it."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

from torch import Tensor

from swiftrl.data.media.inputs import Media, MediaTensors
from swiftrl.packing.sequence import TokenSequence


@dataclass
class Episode:
    """Its tensors are on the CPU, with one value for each token of the completion."""

    prompt: list[int]
    completion: list[int]
    media: Media | None
    location: str  # the row's file and line
    truncated: bool  # it ran out of tokens
    sampler_log_probs: Tensor
    scores: list[float]  # one for each reward; NaN where a reward gave none
    is_masked: bool = False  # it gives no gradient, and so needs no forward pass
    old_log_probs: Tensor | None = None  # the policy's when it was sampled; None if the policy has not changed since
    ref_log_probs: Tensor | None = None
    advantages: Tensor | None = None  # in GRPO without a teacher, a single value
    old_values: Tensor | None = None  # PPO: the critic's when it was sampled
    returns: Tensor | None = None
    mean_loss_tokens: float = 0.0  # over its rollout's completions, with 0 for a filtered one; dapo divides by it
    # The turns in the contexts that sampled them. `completion` then has the trained tokens of them all, in order.
    turn_sequences: list[TokenSequence] = field(default_factory=list)

    @property
    def sequences(self) -> list[TokenSequence]:
        if self.is_masked:
            return [TokenSequence(self.prompt + self.completion, len(self.prompt), [], self.media)]
        return self.turn_sequences or [TokenSequence.from_completion(self.prompt, self.completion, self.media)]

    @property
    def ref_log_ratio(self) -> Tensor:
        """For each token, the old policy's log-prob minus the reference's."""
        assert self.old_log_probs is not None and self.ref_log_probs is not None
        return self.old_log_probs - self.ref_log_probs

    def state_dict(self) -> dict[str, object]:
        return _plain(self) | {"turn_sequences": list(map(_plain, self.turn_sequences))}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any], known: dict[int, MediaTensors]) -> "Episode":
        def with_media(values: dict[str, Any]) -> dict[str, Any]:
            return values | {"media": Media.from_state_dict(values["media"], known) if values["media"] else None}

        sequences = [TokenSequence(**with_media(each)) for each in state.get("turn_sequences", ())]
        return replace(cls(**with_media(state)), turn_sequences=sequences)


def _plain(record: Episode | TokenSequence) -> dict[str, object]:
    values = {each.name: getattr(record, each.name) for each in fields(record)}
    return values | {"media": record.media.state_dict() if record.media else None}
