"""The ways of running a micro-batch through a model."""

from dataclasses import dataclass, field

from swiftrl.distributed.mesh import Mesh


@dataclass(frozen=True, order=True)
class ForwardMode:
    """Modes are ordered: the lesser of two relies on fewer optimisations."""

    packed: bool  # one row without padding
    share_prefix: bool = False
    varlen: bool = False  # attention in one variable-length call, in place of SDPA on each segment
    features: bool = False  # the Tower encodes each image once; otherwise the model encodes those of every row
    ranks: Mesh = field(default=Mesh(), compare=False)  # those that split a packed row between them

    def __str__(self) -> str:
        if not self.packed:
            return "padded batches, each image encoded once" if self.features else "padded batches"
        sharing = "each prompt once" if self.share_prefix else "prompts not shared"
        return f"no padding, {sharing}, {'variable-length attention' if self.varlen else 'SDPA'}"


PADDED = ForwardMode(packed=False)
