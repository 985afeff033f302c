"""Counts of work that do not depend on a machine's speed. They are taken on the tests' simulated GPU, in bfloat16.

    python -m tests.simulated_cuda examples/benchmarks/counts.py    # from the repository's root

The models have random weights, and Qwen2.5's layers at a toy width. Launches are counted with 2 and with 4 layers, and
extrapolated to the 28 of Qwen2.5-7B.
"""

import io
import json
import random
import string
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from unittest.mock import patch

import gpu_workloads
import torch
from PIL import Image

from swiftrl.commands.assemble import assemble
from swiftrl.commands.train import prepare
from swiftrl.console import quieten_libraries
from swiftrl.model.load import causal_lm
from swiftrl.model.parts import Parts
from swiftrl.options.parser import parse
from swiftrl.packing.balance import balance
from swiftrl.packing.micro_batches import UnitSize, token_count
from swiftrl.packing.mode import ForwardMode
from tests.simulated_cuda.state import gpu

LAYERS = 28
MARK = "#"  # stands once in each prompt, and is in no other text
REWARD = Path(__file__).resolve().with_name("reward.py")
GRPO = f"rlhf --rlhf_type grpo --external_plugins {REWARD} --reward_funcs checksum --reward_timeout 0"
QUIET = "--torch_dtype bfloat16 --max_steps 1 --save_strategy no --report_to none --write_report false"


@dataclass(frozen=True, eq=False)
class Call:
    """One forward pass, with the counters as it began."""

    ids: torch.Tensor
    trains: bool
    launches: int
    syncs: int

    @property
    def decodes(self) -> bool:
        return self.ids.size(1) == 1 and not self.trains


@dataclass
class Step:
    calls: list[Call] = field(default_factory=list)
    sequences: list[list[int]] = field(default_factory=list)  # trained on, up to the last token that predicts one
    sampled: list[int] = field(default_factory=list)  # each completion's length
    tower_calls: int = 0
    mark: int = 0  # the id of MARK


def text(tokens: int, seed: int) -> str:
    return "".join(random.Random(seed).choices(string.ascii_letters, k=tokens))


def chat(prompt: str, answer: str | None = None, system: str | None = None) -> dict:
    turns = {"system": system, "user": prompt, "assistant": answer}
    return {"messages": [{"role": role, "content": content} for role, content in turns.items() if content]}


def one_step(folder: Path, command: str, rows: list[dict], layers: int = 2, model: str = "toy") -> Step:
    if not (path := folder / f"{model}-{layers}").exists():
        with patch.dict(gpu_workloads.TOY_TEXT, num_hidden_layers=layers, layer_types=["full_attention"] * layers):
            gpu_workloads.write_model(model, path)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    words = f"{command} {QUIET} --model {path} --dataset {folder}/rows.jsonl --output_dir {folder}/out".split()
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), ExitStack() as hooks:
        run, step = assemble(*prepare(parse(words))), Step()
        method, policy = run.trainer.method, causal_lm(run.trainer.model)
        step.mark, prepare_units = method.runner.source.tokenizer.convert_tokens_to_ids(MARK), method.prepare

        def on_embedding(module: torch.nn.Module, args: tuple[torch.Tensor]) -> None:
            step.calls.append(Call(args[0], torch.is_grad_enabled(), gpu.launches.total(), gpu.syncs.total()))

        def on_tower(module: torch.nn.Module, args: object) -> None:
            step.tower_calls += 1

        def counting_from_here(rows: object) -> list:  # which leaves out the parity check and the memory trial
            hooks.enter_context(policy.get_input_embeddings().register_forward_pre_hook(on_embedding))
            if tower := Parts(policy).tower:
                hooks.enter_context(tower.register_forward_pre_hook(on_tower))
            prepared = prepare_units(rows)
            for sequence in (each for units in prepared for unit in units for each in unit.sequences):
                step.sequences.append(sequence.ids[: sequence.computed_length])
                step.sampled.append(len(sequence.output_positions))
            return prepared

        method.prepare = counting_from_here
        run.train()
    return step


def over_the_tree(step: Step) -> float:
    """The tree has a token for each distinct prefix, however short."""
    nodes: dict[tuple[int, int], int] = {}
    for ids in step.sequences:
        node = -1
        for token in ids:
            node = nodes.setdefault((node, token), len(nodes))
    return sum(call.ids.numel() for call in step.calls if call.trains) / len(nodes)


def sharing(folder: Path) -> Iterator[tuple[str, str]]:
    split = "--gradient_accumulation_steps 8 --max_completion_length 48 --max_tokens_per_micro_batch"
    group = one_step(folder, f"{GRPO} {split} 470", [chat(MARK + text(350, 0))])
    passes = sum(call.trains for call in group.calls) - 1
    yield f"Tokens in training over the prefix tree: a group in {passes} micro-batches", f"{over_the_tree(group):.3f}"
    rows = [chat(text(40, seed), text(60, -seed), system=text(300, 0)) for seed in range(1, 17)]
    system = one_step(folder, "sft --max_tokens_per_micro_batch 1024", rows)
    yield "The same: SFT on 16 rows with one system prompt", f"{over_the_tree(system):.3f}"

    prompts = sum(
        step_call.ids[0].tolist().count(group.mark) > 0 for step_call in group.calls if step_call.ids.size(1) > 300
    )
    yield "Forward passes of that group's prompt: sampler, reference and policy", str(prompts)
    Image.new("RGB", (112, 112), "red").save(folder / "red.png")
    row = chat("<image>" + text(350, 0)) | {"images": [str(folder / "red.png")]}
    yield "Forward passes of an image", str(one_step(folder, f"{GRPO} {split} 490", [row], model="toy-VL").tower_calls)


def sampling(folder: Path) -> Iterator[tuple[str, str]]:
    flags = "--gradient_accumulation_steps 24 --max_completion_length 200 --sampler_max_num_seqs 12 --stop_words a b"
    step = one_step(folder, f"{GRPO} {flags}", [chat(text(30, seed)) for seed in range(3)])
    decoding = [call for call in step.calls if call.decodes]
    rows, needed = sum(len(call.ids) for call in decoding), sum(length - 1 for length in step.sampled)
    yield (
        f"Rows decoded after they had finished, at a mean length of {fmean(step.sampled):.0f}",
        f"{1 - needed / rows:.1%}",
    )
    after = step.calls[step.calls.index(decoding[-1]) + 1]
    yield "Host synchronisations a decoded token", f"{(after.syncs - step.calls[0].syncs) / len(decoding):.3f}"


def launches(folder: Path) -> Iterator[tuple[str, str]]:
    def extrapolated(command: str, rows: list[dict], *kinds: str) -> list[str]:
        steps = [one_step(folder, command, rows, layers) for layers in (2, 4)]
        counts = [[_launches_a_call(step, kind) for step in steps] for kind in kinds]
        return [f"{few + (many - few) * (LAYERS - 2) / 2:,.0f}" for few, many in counts]

    single = "--gradient_accumulation_steps 4 --max_tokens_per_micro_batch 1 --gradient_checkpointing true"
    (sft,) = extrapolated(f"sft {single}", [chat(text(40, seed), text(20, -seed)) for seed in range(4)], "trains")
    pairs = (
        "--num_generations 2 --gradient_accumulation_steps 8 --max_completion_length 8 --max_tokens_per_micro_batch 90"
    )
    token, grpo = extrapolated(
        f"{GRPO} {pairs} --gradient_checkpointing true",
        [chat(text(40, seed)) for seed in range(4)],
        "decodes",
        "trains",
    )
    yield "Kernel launches a decoded token", token
    yield "Kernel launches an SFT pass, with checkpointing", sft
    yield "Kernel launches a GRPO pass, with checkpointing", grpo


def _launches_a_call(step: Step, kind: str) -> float:
    """From the start of one such forward pass to the start of the next."""
    pairs = [pair for pair in pairwise(step.calls) if all(getattr(call, kind) for call in pair)]
    return median(after.launches - before.launches for before, after in pairs)


def busiest_rank(ranks: int, groups: int, group_size: int, seed: int) -> float:
    """Its tokens over the mean. Lengths are log-normal with sigma 1, and cut at ten times their median.

    In a group, the completions' median is itself such a length, and no completion has more than 4,096 tokens.
    """
    rng, mode = random.Random(seed), ForwardMode(True, True)

    def length(middle: int) -> int:
        return 1 + int(middle * min(10, rng.lognormvariate(0, 1)))

    per_rank: list[list[UnitSize]] = [[] for _ in range(ranks)]
    for group in range(ranks * groups):
        prompt, middle = length(100), length(300)
        completions = [min(4096, length(middle // 2)) for _ in range(group_size)] if group_size > 1 else [middle]
        per_rank[group % ranks] += [UnitSize(group, prompt, (tokens,)) for tokens in completions]
    loads = [token_count([per_rank[rank][index] for rank, index in own], mode) for own in balance(per_rank, mode)]
    return max(loads) / fmean(loads)


def balancing() -> Iterator[tuple[str, str]]:
    for title, groups, size in (
        ("The busiest of 8 ranks over the mean: 16 rows", 16, 1),
        ("The same: 4 groups of 8", 4, 8),
    ):
        ratios = [busiest_rank(8, groups, size, seed) for seed in range(100)]
        yield f"{title} a rank, on average (and at worst) in 100 steps", f"{fmean(ratios):.3f} ({max(ratios):.3f})"


if __name__ == "__main__":
    quieten_libraries()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        counts = [*sharing(folder), *sampling(folder), *launches(folder), *balancing()]
    print("\n".join(["| Count | swiftrl |", "|---|---|", *(f"| {name} | {value} |" for name, value in counts)]))
