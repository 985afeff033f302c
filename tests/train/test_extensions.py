"""Tuners and optimizers from libraries, callbacks, plugins, and CHORD."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers as hf
from peft import PeftModel

from swiftrl.cli import main
from swiftrl.methods.mixed_sft import chord_mu
from swiftrl.options.options import Options
from tests import tiny, tiny_vision
from tests.running import argv, assert_close, assert_same_steps, build, logged, record, weights
from tests.tasks.models import labelled

SAVED = "--max_steps 2 --save_strategy steps --save_steps 1 --add_version false --gradient_accumulation_steps 4"
IDS = torch.arange(10, 30)[None]
PLUGIN = """
import torch
from swift.callbacks import TrainerCallback, callbacks_map
from swift.loss import BaseLoss, loss_map
from swift.metrics import EvalMetrics, eval_metrics_map
from swift.optimizers import OptimizerCallback, optimizers_map
from swift.trainers import per_token_loss_func

class Doubled(BaseLoss):
    def __call__(self, outputs, labels, *, num_items_in_batch=None, loss_scale=None, **kwargs):
        return 2 * (per_token_loss_func(outputs, labels) * loss_scale).sum() / num_items_in_batch

class OfClasses(BaseLoss):
    def __call__(self, outputs, labels, **kwargs):
        return torch.nn.functional.cross_entropy(outputs.logits, labels)

class Wrong(EvalMetrics):
    def compute_metrics(self, prediction):
        return {"wrong": float((prediction.predictions.argmax(1) != prediction.label_ids).mean())}

class Plain(OptimizerCallback):
    def create_optimizer(self, model=None):
        return torch.optim.SGD([p for p in self.trainer.model.parameters() if p.requires_grad], lr=0.5)

class StopEarly(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop = self.trainer.state.global_step == 2

loss_map.update(doubled=Doubled, of_classes=OfClasses)
eval_metrics_map["wrong"], optimizers_map["plain"], callbacks_map["stop"] = Wrong, Plain, StopEarly
"""


@pytest.fixture
def words(model_folder):
    data = tiny.write_jsonl(Path("rows.jsonl"), tiny.rows(8))
    Path("plugin.py").write_text(PLUGIN)
    return lambda flags, method="sft": argv(method, model_folder(), data, flags)


@pytest.mark.parametrize(
    "flags",
    [
        "ia3",
        "oft --tuner_kwargs '{\"oft_block_size\": 4}'",
        "vera --vera_rank 16",
        "fourierft --fourier_n_frequency 40",
        "lokr --lora_rank 4",
        "miss --lora_rank 4",
    ],
)
def test_pefts_tuners_train_resume_and_merge(flags, words, model_folder):
    flags = f"{SAVED} --tuner_type {flags} --learning_rate 0.5"
    assert main(words(flags)) == 0
    assert main(words(f"{flags} --resume_from_checkpoint out/checkpoint-1 --output_dir resumed")) == 0
    ours, theirs = (weights(Path(folder, "checkpoint-2")) for folder in ("resumed", "out"))
    assert all(ours[key].equal(theirs[key]) for key in theirs)
    assert main(["export", "--adapters", "out/checkpoint-2", "--merge_lora", "true", "--output_dir", "merged"]) == 0
    base, merged = map(hf.AutoModelForCausalLM.from_pretrained, (model_folder(), "merged"))
    before = base(IDS).logits
    trained = PeftModel.from_pretrained(base, "out/checkpoint-2")(IDS).logits
    assert (trained - before).norm() > 1e-3 * before.norm()
    assert_close(merged(IDS).logits, trained)


def test_dpo_and_grpo_take_such_a_tuner(words):
    steps = record(build(words("--tuner_type ia3 --max_steps 1 --per_device_train_batch_size 4", "grpo")))
    assert steps.logs[0]["kl"] > 1e-5 and steps.logs[0]["sampler/log_prob_gap"] < 1e-4
    assert build(words("--tuner_type ia3 --max_steps 1", "dpo")).train().training_loss == pytest.approx(math.log(2))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tuner_type prefix_tuning", "cannot be merged"),
        ("--tuner_type poly", "cannot be merged"),
        ("--tuner_type reft", "no longer kept"),
        ("--tuner_type lroa", "Did you mean lora"),
        ("""--tuner_type oft --tuner_kwargs '{"block": 4}'""", "has no `block`"),
        ("--tuner_type lora_llm", "takes images or audio"),
        ("--optimizer muon --deepspeed zero2", "whole matrices"),
        ("--optimizer muon --optim_args speed=3", "Muon takes momentum"),
        ("--use_galore true", "--tuner_type full"),
        ("--optim galore_adamw_layerwise --tuner_type full", "inside each backward pass"),
        ("--callbacks stpo --external_plugins plugin.py", "Did you mean stop"),
        ("--loss_type focal", "nor registered by --external_plugins"),
        ("--lisa_activated_layers 1", "--tuner_type full"),
    ],
)
def test_what_cannot_work_is_refused_before_the_weights_load(flags, message, words, capsys, monkeypatch):
    monkeypatch.setattr("swiftrl.commands.assemble.load_base", None)
    assert main(words(flags)) == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize("family", ["qwen2_5_vl", "llava"])
def test_lora_llm_trains_the_vision_parts_whole(family, vision_folder, tmp_path):
    data = tiny_vision.write_rows(tmp_path / "data", tiny_vision.ROWS[:4])
    assert main(argv("sft", vision_folder(family), data, f"{SAVED} --tuner_type lora_llm --vit_lr 0.5")) == 0
    assert main(["export", "--adapters", "out/checkpoint-2", "--merge_lora", "true", "--output_dir", "merged"]) == 0
    base, merged = map(hf.AutoModelForImageTextToText.from_pretrained, (vision_folder(family), "merged"))
    before = {name: weight.clone() for name, weight in base.state_dict().items()}
    adapted = PeftModel.from_pretrained(base, "out/checkpoint-2")
    assert all("language_model" in name for name, _ in adapted.named_parameters() if "lora_" in name)
    expected = adapted.merge_and_unload().state_dict()
    for name, weight in merged.state_dict().items():
        assert_close(weight, expected[name], name)
    changed = [name for name in before if not before[name].equal(expected[name])]
    assert any("norm" in name and "language" not in name for name in changed)
    assert not any("norm" in name and "language" in name for name in changed)


def test_muon_updates_the_hidden_matrices_and_adamw_the_rest(words):
    trainer = build(words("--tuner_type full --optimizer muon --max_steps 2 --optim_args momentum=0.8"))
    steps = record(trainer)
    named = {name: torch.nn.Parameter(weight) for name, weight in steps.weights[0].items()}
    hidden = [weight for name, weight in named.items() if "_proj.weight" in name]
    decayed = [weight for name, weight in named.items() if "embed" in name or "lm_head" in name]
    others = [weight for name, weight in named.items() if "norm" in name]
    groups = [{"params": decayed}, {"params": others, "weight_decay": 0}]
    optimizers = (
        torch.optim.Muon(hidden, 0.02, 0.1, momentum=0.8, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(groups, 0.02, (0.9, 0.95), 1.0, 0.1),
    )
    for gradients in steps.gradients:
        for name, weight in named.items():
            weight.grad = gradients[name]
        for optimizer in optimizers:
            optimizer.step()
    for name, weight in trainer.model.named_parameters():
        assert_close(weight.detach(), named[name].detach(), name)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "flags", ["--optimizer muon", "--use_galore true --galore_rank 4", "--lisa_activated_layers 1"]
)
def test_these_resume_exactly(flags, dtype, words):
    flags = f"{SAVED} --tuner_type full --torch_dtype {dtype} --adam_epsilon 1e-8 {flags}"
    assert main(words(flags)) == 0
    assert main(words(f"{flags} --resume_from_checkpoint out/checkpoint-1 --output_dir resumed")) == 0
    first, ours, theirs = map(weights, map(Path, ("out/checkpoint-1", "resumed/checkpoint-2", "out/checkpoint-2")))
    assert all(ours[key].equal(theirs[key]) for key in theirs)
    moved = [not first[key].equal(theirs[key]) for key in theirs if "q_proj" in key]
    assert sum(moved) == (1 if "lisa" in flags else 2)


def test_galore_moves_a_matrix_at_its_rank(words):
    trainer = build(words("--tuner_type full --use_galore true --galore_rank 3 --max_steps 1 --weight_decay 0"))
    before = record(trainer).weights[0]
    name = "model.layers.0.mlp.up_proj.weight"
    assert torch.linalg.matrix_rank(trainer.model.get_parameter(name) - before[name], rtol=1e-2) == 3


@pytest.mark.parametrize("flags", ["--num_train_epochs 5", "--streaming true --max_steps 50"])
def test_max_epochs_ends_the_run_with_a_checkpoint(flags, words):
    flags += " --max_epochs 2 --gradient_accumulation_steps 4 --save_strategy steps --add_version false"
    assert main(words(f"{flags} --lr_scheduler_type linear")) == 0
    assert [path.name for path in Path("out").glob("checkpoint-*")] == ["checkpoint-4"]
    assert logged(Path("out"), "learning_rate")[-1] > 0.01


def test_a_plugins_loss_optimizer_and_callback(words):
    flags = "--max_steps 1 --gradient_accumulation_steps 8 --loss_scale react"
    usual = record(build(words(flags)))
    own = "--external_plugins plugin.py --loss_type doubled --optimizer plain --callbacks stop --max_steps 9"
    steps = record(build(words(f"{flags} {own}")))
    assert len(steps.losses) == 2 and steps.losses[0] == pytest.approx(2 * usual.losses[0])
    for name, gradient in usual.gradients[0].items():
        assert_close(steps.gradients[0][name], 2 * gradient, name)
        assert_close(steps.weights[1][name], steps.weights[0][name] - gradient, name)


def test_a_plugins_loss_and_metric_for_a_classifier(words):
    data = tiny.write_jsonl(Path("classes.jsonl"), labelled(8))
    flags = f"--dataset {data} --val_dataset {data} --num_labels 3 --max_steps 2 --max_tokens_per_micro_batch 50"
    trainer = build(words(f"{flags} --external_plugins plugin.py --loss_type of_classes --eval_metric wrong"))
    assert_same_steps(record(trainer), record(build(words(flags))))
    metrics = trainer.evaluate()
    assert metrics["eval_wrong"] == pytest.approx(1 - metrics["eval_acc"])


def test_chords_mu_warms_up_and_decays():
    options = Options(chord_mu_warmup_steps=2, chord_mu_decay_steps=4, chord_mu_peak=0.8, chord_mu_valley=0.2)
    assert [chord_mu(options, step) for step in (0, 1, 2, 4, 6, 9)] == pytest.approx([0, 0.4, 0.8, 0.5, 0.2, 0.2])


@pytest.mark.parametrize("phi", [False, True])
def test_chord_mixes_the_two_gradients(phi, words, model_folder):
    flags = "--max_steps 1 --per_device_train_batch_size 4 --gradient_accumulation_steps 2"
    chord = f"--chord_sft_dataset rows.jsonl --chord_mu_peak 0.3 --chord_enable_phi_function {json.dumps(phi)}"
    grpo, mixed = (record(build(words(f"{flags} {more}", "grpo"))) for more in ("", chord))
    trainer = build(words("--max_steps 1"))
    policy, tokenizer, losses = tiny.perturb(trainer.model), tiny.tokenizer(), []
    for row in tiny.rows(8):
        start = len(tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True)["input_ids"])
        ids = tokenizer.apply_chat_template(row["messages"], return_tensors="pt")["input_ids"][:, :-1]
        nll = torch.nn.functional.cross_entropy(
            policy(input_ids=ids).logits[0, start - 1 : -1], ids[0, start:], reduction="none"
        )
        probability = (-nll).exp().detach()
        losses.append(nll * probability * (1 - probability) if phi else nll)
    torch.cat(losses).mean().backward()
    for name, gradient in mixed.gradients[0].items():
        assert_close(gradient, 0.7 * grpo.gradients[0][name] + 0.3 * policy.get_parameter(name).grad, name)
