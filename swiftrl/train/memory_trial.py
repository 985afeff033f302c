"""A forward and backward pass on the largest micro-batch that a run can meet, to find an OOM before step 1.

It makes no collective call, so one rank can run out of memory without leaving the others waiting.
"""

import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from swiftrl.data.encode import Example
from swiftrl.data.media.inputs import Media
from swiftrl.model.head import STATISTICS
from swiftrl.model.load import causal_lm
from swiftrl.model.parts import Parts
from swiftrl.packing.micro_batches import UnitSize, batch_budget, token_count
from swiftrl.packing.probes import keeping_random_state, probe_tokens
from swiftrl.packing.sequence import TokenSequence, Unit, sequences_of
from swiftrl.packing.texts import sharing_start, texts_of
from swiftrl.rollout.completions import context_size
from swiftrl.train.method import LossInputs, Method
from swiftrl.train.rows import as_prompt, conversation, pair
from swiftrl.train.runner import ModelRunner

BLOCK = 2**28  # bytes of reserved memory in one allocation


def reserve(size: float, device: torch.device) -> list[torch.Tensor]:
    """Hold this many bytes for as long as the result lives."""
    sizes = [min(BLOCK, int(size) - start) for start in range(0, int(size), BLOCK)]
    return [torch.empty(count, dtype=torch.uint8, device=device) for count in sizes]


def can_run_alone(runner: ModelRunner) -> bool:
    """A pass needs other ranks if the weights or the rows are sharded, or if a vision part trains under DeepSpeed."""
    if runner.backend.shards_weights or runner.options.model_parallel_size > 1:
        return False
    if not runner.options.deepspeed:
        return True
    trains_vision = runner.vision and Parts(causal_lm(runner.models.policy)).training() - {"llm"}
    is_reentrant = runner.options.gradient_checkpointing_kwargs.get("use_reentrant")  # which needs .backward()
    return not (trains_vision or is_reentrant)


def run_trial(method: Method[LossInputs], units: list[Unit[None]]) -> None:
    """It leaves the gradients and the random state as they were."""
    runner, models = method.runner, method.runner.models
    batch = runner.pack(sequences_of(units))
    was_training = models.policy.training
    try:
        with keeping_random_state(method.context.device):
            outputs = method.forward(models.trained.train(), batch, [])
            loss = torch.stack([each.mean() for name, each in outputs.values.items() if name not in STATISTICS]).sum()
            if method.options.deepspeed:
                # Accumulating a gradient would start DeepSpeed's reduction. The gradient of each model's first
                # weight alone takes a backward pass through all its layers.
                firsts = [next((w for w in model.parameters() if w.requires_grad), None) for model in models.all]
                torch.autograd.grad(loss, [weight for weight in firsts if weight is not None], allow_unused=True)
            else:
                loss.backward()
    finally:
        models.trained.train(was_training)
        if not method.options.deepspeed:
            models.trained.zero_grad()
        batch.release_features()


def largest_micro_batch(runner: ModelRunner, longest_first: Iterable[Example]) -> list[Unit[None]]:
    """The data's longest rows, with completions at their limit, topped up to the token budget."""
    options, mode = runner.options, runner.mode
    batch_size = options.per_device_train_batch_size
    in_a_step = math.inf if options.packing else batch_size * options.gradient_accumulation_steps
    budget = runner.token_budget(training=True)
    by_count = options.micro_batch_term or (budget is None and not mode.packed)
    chosen: list[Unit[None]] = []
    sizes: list[UnitSize] = []
    first_tokens = probe_tokens(causal_lm(runner.models.policy), 512).unique().tolist()
    groups: dict[int, int] = {}
    for unit in _units(runner, longest_first, completion_tokens=None):
        size = UnitSize.of(unit)
        # The longest rows may share a system prompt that the others lack, so here different prompts share nothing.
        group = groups.setdefault(size.group, len(groups))
        unit = _starting_with(first_tokens[group % len(first_tokens)], unit)
        budget = budget or batch_budget([size], batch_size)
        if chosen and not by_count and token_count([*sizes, size], mode) > budget:
            room = min(budget - token_count(sizes, mode), size.longest_sequence)
            if mode.packed and room > 1 and options.has_task:  # one output, as a text has
                chosen.append(Unit([TokenSequence([first_tokens[-1]] * room, 0, [room - 1])], None))
            elif mode.packed and room > 1:
                chosen.append(
                    _random_completion(runner, [runner.source.tokenizer.pad_token_id], None, room - 1, seed=0)
                )
            break
        chosen.append(unit)
        sizes.append(size)
        if len(chosen) == (batch_size if by_count and not options.packing else in_a_step):
            break
        if by_count and options.packing and token_count(sizes, mode) >= budget:
            break
    return chosen


def _starting_with(token: int, unit: Unit[None]) -> Unit[None]:
    """A sequence with media is left as it is, since its first token may belong to an image."""
    return Unit([each if each.media else replace(each, ids=[token, *each.ids[1:]]) for each in unit.sequences], None)


def smallest_unit(runner: ModelRunner, row: Example) -> Unit[None]:
    """The least that training on this row takes: a completion may end after one token."""
    return next(_units(runner, [row], completion_tokens=1))


def _units(runner: ModelRunner, rows: Iterable[Example], completion_tokens: int | None) -> Iterator[Unit[None]]:
    options = runner.options
    for stored in rows:
        (row,) = runner.load_rows([stored])
        if options.has_task:
            texts = texts_of(row, None)[: 1 + options.max_negative_samples if "reranker" in options.method else None]
            yield Unit(sharing_start(texts), None)
            continue
        if not options.samples_completions:
            yield Unit(pair(row) if "rejected_ids" in row else [conversation(row)], None)
            continue
        row = as_prompt(row)
        length = completion_tokens or min(
            options.episode_length, context_size(options, runner.source) - len(row["prompt"])
        )
        if len(row.get("input_ids", ())) > len(row["prompt"]) + length:  # GKD trains on the data's responses too
            yield Unit([conversation(row)], None)
            continue
        for seed in range(options.num_generations if options.has_rewards else 1):
            yield _random_completion(runner, row["prompt"], row.get("media"), length, seed)


def _random_completion(
    runner: ModelRunner, prompt: list[int], media: Media | None, length: int, seed: int
) -> Unit[None]:
    ids = random.Random(seed).choices(probe_tokens(causal_lm(runner.models.policy), 64).tolist(), k=length)
    return Unit([TokenSequence.from_completion(prompt, ids, media)], None)
