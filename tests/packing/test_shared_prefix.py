"""Micro-batches that continue a shared prefix, against the model's own logits, one sequence at a time."""

import gc
import random
import weakref
from dataclasses import replace
from itertools import chain

import pytest
import torch
import transformers as hf

from swiftrl.kernels.install import apply_kernels
from swiftrl.model.checkpointing import set_checkpointing
from swiftrl.model.head import LogProbHead
from swiftrl.model.load import causal_lm
from swiftrl.packing import attention
from swiftrl.packing.batch import pack
from swiftrl.packing.forward import cached_prefix, forward, use_mode
from swiftrl.packing.micro_batches import UnitSize, token_count
from swiftrl.packing.mode import ForwardMode
from swiftrl.packing.parity_check import shared_prefix_problem
from swiftrl.packing.prefix_cache import PrefixCache
from swiftrl.packing.schedule import Shape, aligned, schedule, split_step, waits_more_than_it_saves
from swiftrl.packing.sequence import TokenSequence, Unit, sequences_of
from swiftrl.packing.shared_prefix import shareable_length
from tests import flash_attention, tiny
from tests.packing.test_forward import SHARED, gradients, plain_outputs
from tests.running import assert_close


def random_units(rng, system=None):
    """Groups of any size, with or without a system prompt. Some prompts are one token longer than that."""
    system = rng.choices(range(2, 99), k=rng.choice([0, 17, 30]) if system is None else system)
    units = []
    for _ in range(rng.randint(1, 4)):
        prompt = system + rng.choices(range(2, 99), k=rng.choice([1, 2, 9, 25]))
        for _ in range(rng.choice([1, 2, 6])):
            sequence = TokenSequence.from_completion(prompt, rng.choices(range(2, 99), k=rng.choice([1, 2, 9, 14])))
            is_masked = units and rng.random() < 0.1
            units.append(Unit([replace(sequence, output_positions=[]) if is_masked else sequence], None))
    rng.shuffle(units)
    return units


def split_of(units, budget):
    return split_step(list(map(UnitSize.of, units)), SHARED, 1, budget, shareable_length(sequences_of(units)))


def walk(model, units, micro_batches, weight_of, mode=SHARED):
    """Each unit's log-probs, and the tokens that were computed. The gradients are left in the model."""
    base, log_probs, tokens = causal_lm(model), {}, []
    use_mode(base, mode)
    with base.get_input_embeddings().register_forward_pre_hook(lambda _, args: tokens.append(args[0].numel())):
        for each in micro_batches:
            sequences = sequences_of([units[index] for index in each.indices])
            batch = replace(pack(sequences, mode, base, each.prefix.length if each.prefix else 0), prefix=each.prefix)
            values = forward(model, batch, LogProbHead(), cache=cached_prefix(model, batch, mode, base)).values
            (values["log_probs"] * weight_of(batch.targets)).sum().backward()
            log_probs |= zip(each.indices, values["log_probs"].split(batch.output_counts), strict=True)
            for loss in chain(*(prefix.finish() for prefix in each.finishes)):
                (1024 * loss).backward()  # float16's loss scale, which must not be applied to the prefix twice
    return log_probs, sum(tokens)


def assert_like_plain(model, plain, seeds, mode=SHARED):
    depths = set()
    for seed in seeds:
        rng = random.Random(seed)
        units, budget = random_units(rng), rng.choice([2, 45, 70])
        own, other = split_of(units, budget), split_of(random_units(rng), 30)
        micro_batches = schedule(aligned(own, [own.shape, other.shape] if seed % 2 else [own.shape]), units)
        depths |= {bool(each.prefix.start) + 1 for each in micro_batches if each.prefix and each.prefix.sequence}
        model.zero_grad()
        log_probs, _ = walk(model, units, micro_batches, torch.sin, mode)
        order = sorted(log_probs)
        sequences = sequences_of([units[index] for index in order])
        assert sequences == [sequence for sequence in sequences_of(units) if sequence.output_positions]
        expected = plain_outputs(plain, sequences)[0]
        assert_close(torch.cat([log_probs[index] for index in order]), expected, seed)
        targets = torch.tensor([s.ids[position + 1] for s in sequences for position in s.output_positions])
        for name, gradient in gradients(plain, (expected * targets.sin()).sum()).items():
            assert_close(model.get_parameter(name).grad, gradient, (seed, name))
    assert depths == {1, 2}


@pytest.mark.parametrize(
    ("family", "lora", "checkpointing"),
    [("qwen3", True, False), ("qwen2", False, True), ("mistral", True, True), ("gpt2", False, False)]
    + [(family, index % 2 == 0, index < 3) for index, family in enumerate([*tiny.MECHANISMS, "gemma4"])]
    + [("hybrid", False, False)],
)
def test_random_steps(family, lora, checkpointing):
    plain, model = tiny.model(family, lora), tiny.model(family, lora)
    apply_kernels(causal_lm(model))
    if checkpointing:
        set_checkpointing(model.train(), True, {})
    assert_like_plain(model, plain, range(5))


def test_variable_length_attention(monkeypatch):
    monkeypatch.setattr(attention, "varlen_attn", flash_attention.varlen_attn)
    assert_like_plain(*(tiny.model("gemma3", lora=True) for _ in range(2)), range(5), ForwardMode(True, True, True))


def group(prompt=40, size=8):
    ids = random.Random(0).choices(range(2, 99), k=prompt)
    return [Unit([TokenSequence.from_completion(ids, [100 + index] * 10)], None) for index in range(size)]


def scheduled(units, budget):
    split = split_of(units, budget)
    return schedule(aligned(split, [split.shape]), units)


def test_bfloat16_is_as_near_to_float32_as_one_micro_batch():
    def gradient(dtype, budget):
        model = tiny.model("qwen2", lora=True).to(dtype)
        walk(model, group(), scheduled(group(), budget), torch.sin)
        return torch.cat([weight.grad.float().flatten() for weight in model.parameters() if weight.requires_grad])

    exact = gradient(torch.float32, 999)
    whole, split = ((gradient(torch.bfloat16, budget) - exact).norm() for budget in (999, 60))
    assert 0 < split < 1.25 * whole


def test_a_prompt_is_computed_once_and_freed_after_its_last_micro_batch(monkeypatch):
    recorded, record = [], PrefixCache.record
    monkeypatch.setattr(PrefixCache, "record", lambda *args: (recorded.append(weakref.ref(args[2])), record(*args)))
    micro_batches = scheduled(group(), 60)
    _, tokens = walk(tiny.model("llama"), group(), micro_batches, torch.sin)
    # Each micro-batch has the prompt's last token, which predicts the first of each completion.
    assert len(micro_batches) == 4 and tokens == 39 + 4 + 8 * 9
    gc.collect()
    assert recorded and not any(reference() is not None for reference in recorded)


def test_all_ranks_run_the_same_passes_within_the_budget():
    for seed in range(300):
        rng = random.Random(seed)
        ranks = [random_units(rng) if rng.random() < 0.9 else [] for _ in range(rng.randint(1, 4))]
        budget = rng.choice([2, 40, 70, 200])
        splits = [split_of(units, budget) for units in ranks]
        passes = set()
        for units, split in zip(ranks, splits, strict=True):
            micro_batches = schedule(aligned(split, [each.shape for each in splits]), units)
            passes.add(
                tuple((bool(m.prefix), bool(m.prefix and m.prefix.parent), len(m.finishes)) for m in micro_batches)
            )
            wanted = [index for index, unit in enumerate(units) if unit.sequences[0].output_positions]
            assert sorted(index for each in micro_batches for index in each.indices) == wanted
            for each in (each for each in micro_batches if len(each.indices) > 1):
                sizes = [UnitSize.of(units[index]) for index in each.indices]
                start = shareable_length(sequences_of(units)) * (len({size.group for size in sizes}) - 1)
                assert token_count(sizes, SHARED) - start <= budget
        assert len(passes) == 1 and all(passes)


def test_ranks_in_lockstep_keep_no_prompts_if_they_would_mostly_wait():
    def waits(first, second, prompt):
        shapes = [
            Shape(groups, others, False, prompt * (sum(groups) - len(groups))) for groups, others in (first, second)
        ]
        return waits_more_than_it_saves(shapes, budget=1000)

    assert waits(([2], 6), ([8], 0), prompt=300) and not waits(([2], 6), ([8], 0), prompt=900)
    assert not waits(([], 8), ([8], 0), prompt=30) and not waits(([5, 3], 0), ([4, 4], 0), prompt=300)


def test_the_tokens_of_a_step_stay_within_5_percent_of_its_prefix_tree():
    for seed in range(300):
        rng = random.Random(seed)
        system, size = rng.choice([0, 20, 500]), rng.choice([1, 4, 16])
        prompts = [system + rng.choice([5, 80, 900]) for _ in range(rng.randint(2, 9))]
        sizes = [UnitSize(n, prompt, (rng.randint(50, 400),)) for n, prompt in enumerate(prompts) for _ in range(size)]
        split = split_step(sizes, SHARED, 1, rng.choice([512, 1024, 4096]), system)

        def once(indices, sizes=sizes, system=system):
            groups = len({sizes[index].group for index in indices})
            return token_count([sizes[index] for index in indices], SHARED) - (groups - 1) * system

        tokens = sum(map(once, split.others)) + sum(once(list(chain(*parts))) for parts in split.large_groups)
        tokens -= split.shares_start * (split.parts - 1) * system
        assert tokens <= 1.05 * once(range(len(sizes))), seed


def test_the_parity_check_finds_a_model_that_cannot_continue_a_prefix(monkeypatch):
    def problem(model):
        use_mode(model, SHARED)
        return shared_prefix_problem(model, SHARED)

    assert problem(tiny.model("hybrid")) is None
    stretched = hf.LlamaConfig(**tiny.SIZES, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    assert "rotary embedding" in problem(hf.LlamaForCausalLM(stretched))
    looped = tiny.model("llama")
    looped.model.layers[1] = looped.model.layers[0]
    assert "runs twice" in problem(looped)
    extended = PrefixCache.extended
    monkeypatch.setattr(PrefixCache, "extended", lambda *args: 2 * extended(*args))
    assert "off by" in problem(tiny.model("llama"))
