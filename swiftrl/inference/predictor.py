"""Running a classifier, an embedding or a reranker on rows, as training ran it."""

from collections.abc import Collection
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from swiftrl.console import notice
from swiftrl.data.encode import Example
from swiftrl.data.loaded import LoadRows, without_media
from swiftrl.export.merging import load_merged
from swiftrl.model.source import ModelSource
from swiftrl.model.task_head import TaskHead
from swiftrl.model.tower import Tower
from swiftrl.options.groups.tasks import REGRESSION, SINGLE
from swiftrl.options.options import Options
from swiftrl.packing.attention import has_varlen
from swiftrl.packing.batch import pack
from swiftrl.packing.forward import accept_encoder_heads, forward
from swiftrl.packing.long_probe import LongProbe
from swiftrl.packing.mode import PADDED, ForwardMode
from swiftrl.packing.parity_check import select_mode
from swiftrl.packing.sequence import TokenSequence
from swiftrl.packing.texts import Target, sharing_start, target_of, texts_of

TOKENS = {"cuda": 16384, "cpu": 2048}  # in one forward pass, unless a single text is longer


class Predictor:
    def __init__(self, options: Options, source: ModelSource, media: Collection[str]) -> None:
        """`media` names the columns of media that the rows may have."""
        self.options, self.head = options, TaskHead.of(options, source.tokenizer)
        self.model = load_merged(options, source).to("cpu" if options.use_cpu else "cuda")
        self.load_rows: LoadRows = without_media
        if source.multimodal:
            from swiftrl.data.media.loader import MediaLoader

            self.load_rows = MediaLoader(source.multimodal.processing, [])
            Tower(self.model, set(), cache=True)
        self.mode = _fastest_mode(self.model, source, media)

    @torch.no_grad()
    def __call__(self, examples: list[Example]) -> list[tuple[Target, Tensor]]:
        """Each row's outputs, on the host, with one row for each of its texts."""
        rows = self.load_rows(examples)
        texts = [texts_of(row, self.head.pad_id) for row in rows]
        sequences = list(chain(*map(sharing_start, texts)))
        order = list(range(len(sequences)))
        if not self.mode.packed:  # long before short, which keeps the padding low
            order.sort(key=lambda index: -len(sequences[index].ids))
        batches = _batches([sequences[index] for index in order], TOKENS[self.model.device.type], self.mode.packed)
        values = [
            forward(self.model, pack(each, self.mode, self.model), self.head).values["outputs"] for each in batches
        ]
        outputs = torch.cat(values).cpu()[torch.tensor(order).argsort()].split(list(map(len, texts)))
        return [(target_of(row, own), each) for row, own, each in zip(rows, texts, outputs, strict=True)]


def answer(outputs: Tensor, options: Options) -> dict[str, Any]:
    """A row's outputs as plain values. `response` is the class, the value, the query's embedding or the scores."""
    if options.task_type == "embedding":
        return {"response": outputs[0].tolist()}
    if options.task_type != "seq_cls":
        return {"response": outputs[:, 0].sigmoid().tolist()}
    logits = outputs[0]
    if options.problem_type == REGRESSION:
        return {"response": logits.tolist() if len(logits) > 1 else logits.item()}
    names = [int(name) if name.isdecimal() else name for name in options.class_names]
    if options.problem_type == SINGLE:
        return {"response": names[int(logits.argmax())], "probabilities": logits.softmax(dim=0).tolist()}
    chosen = [name for name, logit in zip(names, logits.tolist(), strict=True) if logit >= 0]
    return {"response": chosen, "probabilities": logits.sigmoid().tolist()}


def _fastest_mode(model: PreTrainedModel, source: ModelSource, media: Collection[str]) -> ForwardMode:
    if source.is_encoder:
        accept_encoder_heads(model)
        return PADDED
    probe = source.multimodal.probe(media) if source.multimodal and media else None
    wanted = ForwardMode(True, True, has_varlen(model.device, model.dtype), bool(probe))
    mode, reason = select_mode(model, wanted, 1.0, probe, LongProbe(model, gradients=False))
    if reason:
        notice(f'this model cannot take the fastest path: {reason}. Falling back to "{mode}".')
    return mode


def _batches(sequences: list[TokenSequence], budget: int, is_packed: bool) -> list[list[TokenSequence]]:
    batches: list[list[TokenSequence]] = []
    room = 0
    for sequence in sequences:
        size = len(sequence.ids if is_packed or not batches else batches[-1][0].ids)
        if size > room:
            batches.append([])
            room, size = budget, len(sequence.ids)
        batches[-1].append(sequence)
        room -= size
    return batches
