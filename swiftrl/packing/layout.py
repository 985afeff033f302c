"""Which tokens go where in the packed row.

    padded                 packed
    P P P a a a .          P P P | a a | b | Q Q c c
    P P P b b . .                  ^ a reply's segment sees its prompt's segment, then itself
    . Q Q c c c .

A row's last scored token is only a target, so it is left out, with all that follows it. So are rows that score nothing.
A stem that all prompts begin with, such as a system prompt, stands once too, and they continue it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from swiftrl.data.encode import IGNORED
from swiftrl.data.media.inputs import Media

SHORTEST_STEM = 16  # tokens; fewer do not repay the copies of their keys


@dataclass(frozen=True)
class Segment:
    length: int
    prompt: int | None = None  # the index of the segment that this one continues


def lineage(segments: Sequence[Segment], index: int | None) -> list[int]:
    """The segments that one continues, from the first, and then itself."""
    return [] if index is None else [*lineage(segments, segments[index].prompt), index]


@dataclass(frozen=True)
class PackedRow:
    input_ids: Tensor  # [1, tokens]
    position_ids: Tensor  # [1, tokens], each token's place in its own row
    segments: list[Segment]
    scored: Tensor  # [batch, width - 1]: true where the padded batch's next token is scored
    predictors: Tensor  # [scored]: the packed token that predicts each of those, in row order
    targets: Tensor  # [1, scored]
    origins: Tensor  # [tokens]: each token's row in the padded batch
    leaders: list[int]  # the rows whose prompts stand here, in order


def pack(
    input_ids: Tensor, attention_mask: Tensor, labels: Tensor, share_prefix: bool, shown: Sequence[Media | None] = ()
) -> PackedRow:
    device = input_ids.device
    ids, real, labels = input_ids.cpu(), attention_mask.bool().cpu(), labels.cpu()
    scored = (labels[:, 1:] != IGNORED) & real[:, 1:] & real[:, :-1]

    # A row's prompt is all that precedes its first scored token. Rows with equal prompts and media are a group.
    groups: dict[object, list[tuple[int, Tensor, Tensor]]] = {}
    for row in scored.any(dim=1).nonzero().flatten().tolist():
        predicting = scored[row].nonzero().flatten()
        columns, media = real[row].nonzero().flatten(), shown[row] if shown else None
        # Media stay whole, scored or not, and are shared only if all lie in the prompt.
        end = media.end if media else 0
        columns = columns[: max(end, int((columns <= predicting[-1]).sum()))]
        prompt, reply = columns[columns <= predicting[0]], columns[columns > predicting[0]]
        key = (*ids[row, prompt].tolist(), media and media.key) if share_prefix and end <= len(prompt) else row
        groups.setdefault(key, []).append((row, prompt, reply))

    place = torch.zeros_like(ids)  # where each padded token went
    tokens: list[Tensor] = []
    positions: list[Tensor] = []
    origins: list[Tensor] = []
    segments: list[Segment] = []
    used = 0

    def append(row: int, columns: Tensor, prompt: int | None = None) -> None:
        nonlocal used
        steps = torch.arange(len(columns))
        place[row, columns] = used + steps
        tokens.append(ids[row, columns])
        positions.append(steps + sum(segments[index].length for index in lineage(segments, prompt)))
        origins.append(torch.full_like(steps, row))
        segments.append(Segment(len(columns), prompt))
        used += len(columns)

    firsts = [members[0] for members in groups.values()]
    stem = _stem_length([ids[row, prompt] for row, prompt, _ in firsts]) if share_prefix and not any(shown) else 0
    if stem:
        append(firsts[0][0], firsts[0][1][:stem])
    for members in groups.values():
        first, first_prompt, first_reply = members[0]
        if len(members) == 1:
            append(first, torch.cat([first_prompt[stem:], first_reply]), 0 if stem else None)
            continue
        shared = len(segments)
        append(first, first_prompt[stem:], 0 if stem else None)
        for row, prompt, reply in members:
            place[row, prompt] = place[first, first_prompt]
            if len(reply):
                append(row, reply, shared)
    if not segments:
        append(0, torch.tensor([0]))  # every rank must still run every layer, forward and backward

    return PackedRow(
        input_ids=torch.cat(tokens)[None].to(device),
        position_ids=torch.cat(positions)[None].to(device),
        segments=segments,
        scored=scored.to(device),
        predictors=place[:, :-1][scored].to(device),
        targets=labels[:, 1:][scored][None].to(device),
        origins=torch.cat(origins).to(device),
        leaders=[row for row, _, _ in firsts],
    )


def _stem_length(prompts: list[Tensor]) -> int:
    """Each prompt keeps its last token, which predicts a scored one."""
    if len(prompts) < 2:
        return 0
    most = min(map(len, prompts)) - 1
    starts = torch.stack([prompt[:most] for prompt in prompts])
    length = int((starts == starts[0]).all(dim=0).cumprod(dim=0).sum())
    return length if length >= SHORTEST_STEM else 0
