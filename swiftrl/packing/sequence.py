"""What a method hands to the training step: token sequences, and the units that the loss is taken over."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from swiftrl.data.encode import IGNORED
from swiftrl.data.media.inputs import Media

LossInputs = TypeVar("LossInputs", covariant=True)


@dataclass(frozen=True)
class TokenSequence:
    ids: list[int]
    prompt_length: int  # the tokens before the completion
    # The head reads the hidden states at these positions, which ascend. Each predicts the token after it.
    output_positions: list[int]
    media: Media | None = None
    in_router_loss: bool = False  # a mixture's router loss reads every token, so then none is left out
    is_branch: bool = False  # one of an episode's several sequences, each of which repeats much of the one before
    second_segment: int = 0  # for a BERT-like model, where token type 1 begins; 0 if it has none

    @classmethod
    def from_labels(cls, ids: list[int], labels: list[int], media: Media | None = None) -> "TokenSequence":
        """Predict each token whose label is not IGNORED."""
        positions = [position for position, label in enumerate(labels[1:]) if label != IGNORED]
        return cls(ids, positions[0] + 1 if positions else len(ids), positions, media)

    @classmethod
    def from_completion(cls, prompt: list[int], completion: list[int], media: Media | None = None) -> "TokenSequence":
        """Predict every token of the completion."""
        first = len(prompt) - 1
        return cls(prompt + completion, len(prompt), list(range(first, first + len(completion))), media)

    @property
    def media_end(self) -> int:
        """The position after the last image or video token."""
        return self.media.end if self.media else 0

    @property
    def padded_length(self) -> int:
        """Its tokens in a padded batch. Without outputs it keeps its prompt, which counts in the router loss."""
        return len(self.ids) if self.output_positions else max(self.prompt_length, self.media_end)

    @property
    def computed_length(self) -> int:
        """The tokens after the last output position change no output, so they are left out. Media stay whole."""
        if self.in_router_loss:
            return self.padded_length
        return max(self.output_positions[-1] + 1, self.media_end) if self.output_positions else 0


@dataclass(frozen=True)
class Unit(Generic[LossInputs]):
    """A row, a preference pair or an episode. It is never split between micro-batches."""

    sequences: list[TokenSequence]
    inputs: LossInputs  # what the loss needs beside the model's outputs, such as an advantage
    count: int = 1  # its share of the loss's denominator: 1 in a mean over units, its tokens in a mean over tokens
    location: str = ""  # the row's file and line
    channel: str = ""  # the row's, for --enable_channel_loss


def sequences_of(units: list[Unit[LossInputs]]) -> list[TokenSequence]:
    return [sequence for unit in units for sequence in unit.sequences]
