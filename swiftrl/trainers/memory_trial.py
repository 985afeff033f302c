"""A forward and backward pass on the largest micro-batch that a run can meet, to find an OOM before step 1.

It makes no collective call, so one rank can run out of memory and leave none of the others waiting.
"""

import math
import random
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from accelerate.utils import send_to_device

from swiftrl.data.encode import IGNORED, Example
from swiftrl.model.load import causal_lm
from swiftrl.model.parts import Parts
from swiftrl.packing.cuts import Shape, batch_budget, token_count
from swiftrl.packing.media import items_of
from swiftrl.packing.probes import keeping_random_state, probe_tokens
from swiftrl.rollout.completions import max_new_tokens
from swiftrl.trainers.batches import pair_shape, reply_start, row_batch, row_shape, sides

BLOCK = 2**28  # bytes of reserved memory in one allocation


def reserve(size: float, device: torch.device) -> list[torch.Tensor]:
    """Hold this many bytes for as long as the result lives."""
    sizes = [min(BLOCK, int(size) - start) for start in range(0, int(size), BLOCK)]
    return [torch.empty(count, dtype=torch.uint8, device=device) for count in sizes]


def can_run_alone(trainer: Any) -> bool:
    """Under DeepSpeed a pass needs all ranks if the weights are sharded, or if a vision part trains."""
    if not trainer.zero:
        return True
    trains_vision = trainer.vision and Parts(causal_lm(trainer.model)).training() - {"llm"}
    is_reentrant = trainer.options.gradient_checkpointing_kwargs.get("use_reentrant")  # which needs .backward()
    return not (trainer.zero.shards_weights or trains_vision or is_reentrant)


def run_trial(trainer: Any, examples: list[Example]) -> None:
    """It leaves the gradients, the random state and the metrics as they were."""
    rows = [row for example in examples for row in (sides([example]) if "rejected_ids" in example else [example])]
    rows = [{name: row.get(name) for name in ("input_ids", "labels", "media")} for row in rows]
    policy, was_training = trainer.policy, trainer.model.training
    try:
        with keeping_random_state(trainer.args.device):
            policy.train()
            with trainer.accelerator.autocast():
                loss = trainer.trial_loss(send_to_device(row_batch(rows, trainer.pad_id), trainer.args.device))
            if trainer.zero:
                # Accumulating a gradient would start DeepSpeed's reduction. Each model's first weight spans its depth.
                firsts = [[w for w in model.parameters() if w.requires_grad][:1] for model in trainer.scored_models]
                torch.autograd.grad(loss, [weight for first in firsts for weight in first], allow_unused=True)
            else:
                loss.backward()
    finally:
        policy.train(was_training)
        if not trainer.zero:
            policy.zero_grad()
        for item in items_of([row["media"] for row in rows]):
            item.kept.clear()


def largest_micro_batch(trainer: Any, longest_first: Iterable[Example]) -> list[Example]:
    """From the data's longest rows, with completions at their limit, and topped up to the token budget."""
    options, packing, batch_size = trainer.options, trainer.packing, trainer.options.per_device_train_batch_size
    in_a_step = math.inf if options.packing else batch_size * options.gradient_accumulation_steps
    budget = trainer.token_budget(training=True)
    by_count = options.micro_batch_term or (budget is None and not packing.packed)
    chosen: list[Example] = []
    shapes: list[Shape] = []
    for example in _examples(trainer, longest_first, completion_tokens=None):
        shape = pair_shape(example) if "rejected_ids" in example else row_shape(example)
        budget = budget or batch_budget([shape], batch_size)
        if chosen and not by_count and token_count([*shapes, shape], packing) > budget:
            room = min(budget - token_count(shapes, packing), shape.longest_row)
            if packing.packed and room > 1:
                chosen.append(_completed(trainer, {"prompt": [trainer.pad_id]}, room - 1, seed=0))
            break
        chosen.append(example)
        shapes.append(shape)
        if len(chosen) == (batch_size if by_count and not options.packing else in_a_step):
            break
        if by_count and options.packing and token_count(shapes, packing) >= budget:
            break
    return chosen


def smallest_example(trainer: Any, row: Example) -> Example:
    """The least that training on this row takes: a completion may end after one token."""
    return next(_examples(trainer, [row], completion_tokens=1))


def _examples(trainer: Any, rows: Iterable[Example], completion_tokens: int | None) -> Iterator[Example]:
    options = trainer.options
    for stored in rows:
        (row,) = trainer.load_rows([stored])
        if not options.has_sampler:
            yield row
            continue
        prompt = row if "prompt" in row else row | {"prompt": row["input_ids"][: reply_start(row)]}
        length = completion_tokens or max_new_tokens(prompt, options, trainer.source)
        if len(row.get("input_ids", ())) > len(prompt["prompt"]) + length:  # GKD trains on the data's answers too
            yield row
            continue
        for seed in range(options.num_generations if options.has_rewards else 1):
            yield _completed(trainer, prompt, length, seed)


def _completed(trainer: Any, prompt: Example, length: int, seed: int) -> Example:
    ids = random.Random(seed).choices(probe_tokens(causal_lm(trainer.model), 64).tolist(), k=length)
    labels = [IGNORED] * len(prompt["prompt"]) + ids
    return {"input_ids": prompt["prompt"] + ids, "labels": labels, "media": prompt.get("media")}
