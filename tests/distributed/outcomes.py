"""What a whole run leaves behind, for comparing one layout with another."""

from dataclasses import dataclass
from pathlib import Path

import torch

from swiftrl.distributed import shards
from swiftrl.model.load import causal_lm
from swiftrl.model.parts import layers_in, text_part
from swiftrl.packing import prefix_cache
from swiftrl.packing.recurrence import KEYWORD
from swiftrl.packing.tree import path_from_root
from tests import tiny
from tests.running import assert_close, build, reward_models, weights

TRAINING = "--max_steps 3 --save_strategy steps --save_steps 2 --max_grad_norm 0.5 --learning_rate 0.2"


@dataclass
class Outcome:
    folder: Path
    logs: list
    final: dict  # from the last checkpoint
    bytes_held: list  # by each model on this rank
    bytes_whole: list
    tokens: list  # of each training pass
    continuing: list  # the tokens of each training pass that continues a shared prefix
    tree_depths: list  # of each packed training pass
    mode: str
    kept_gathered: int  # the most weights of the last layer that ZeRO-3 held when a backward pass reached the first

    def logged(self, name):
        return [row[name] for row in self.logs if name in row]


def outcome(words):
    trainer = build(words)
    tokens, continuing, tree_depths = [], [], []

    def count(module, args, kwargs):
        if torch.is_grad_enabled() and "position_ids" in kwargs:
            tokens.append(kwargs["position_ids"].size(-1))
            continuing.extend(tokens[-1:] if getattr(kwargs.get(prefix_cache.KEYWORD), "earlier", None) else [])
        if torch.is_grad_enabled() and KEYWORD in kwargs:
            segments = kwargs[KEYWORD].segments
            tree_depths.append(max(len(path_from_root(segments, index)) for index in range(len(segments))))

    layers, gathered = layers_in(text_part(causal_lm(trainer.model))), [0]

    def count_gathered(gradient):
        released = [p for p in layers[-1].parameters() if shards.under_zero3(p) and not p.ds_persist]
        gathered.append(sum(p.numel() > 0 for p in released))

    def watch_backward(module, args, output):
        if isinstance(output, torch.Tensor) and output.requires_grad:
            output.register_hook(count_gathered)

    layers[0].register_forward_hook(watch_backward)
    causal_lm(trainer.model).base_model.register_forward_pre_hook(count, with_kwargs=True)
    tiny.perturb(trainer.model)
    trainer.train(resume_from_checkpoint=trainer.options.resume_from_checkpoint)
    trainer.accelerator.wait_for_everyone()
    folder = Path(trainer.args.output_dir)
    models = [list(model.parameters()) for model in trainer.runner.models.all + reward_models(trainer)]
    whole = [sum(shards.size(p) * p.element_size() for p in model) for model in models]
    return Outcome(
        folder,
        trainer.state.log_history,
        weights(folder / f"checkpoint-{trainer.state.global_step}"),
        [
            sum(shards.local(p).nbytes + (p.data.nbytes if shards.under_zero3(p) else 0) for p in model)
            for model in models
        ],
        whole,
        tokens,
        continuing,
        tree_depths,
        str(trainer.runner.mode),
        max(gathered),
    )


def assert_same_outcome(got, expected, name=""):
    for metric in ("loss", "grad_norm", "eval_loss", "reward", "eval_reward"):
        assert_close(got.logged(metric), expected.logged(metric), (name, metric))
    assert min(expected.logged("grad_norm")) > 1e-3
    assert got.mode == expected.mode
    assert got.final.keys() == expected.final.keys()
    for key, weight in expected.final.items():
        assert_close(got.final[key], weight, (name, key))
    # The weights alone would agree even if little of the update did.
    before = weights(expected.folder / "checkpoint-2")
    ours, theirs = (torch.cat([(run.final[k] - before[k]).flatten() for k in before]) for run in (got, expected))
    assert (ours - theirs).norm() <= 1e-3 * theirs.norm(), name
