"""Small updates survive bfloat16: in the optimizer's step, and wherever an adapter is merged."""

import copy
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import Adafactor, AutoModelForCausalLM

from swiftrl.cli import main
from swiftrl.model.load import causal_lm
from swiftrl.model.rounding import round_stochastically
from swiftrl.rollout.merge_lora import merged_weights
from swiftrl.rollout.weights import Weights
from swiftrl.train import half_precision
from tests import running, tiny


def share_kept(got, exact):
    """Of the change `exact`, how much is in the change `got`."""
    got, exact = (torch.cat([each[name].flatten().double() for name in sorted(exact)]) for each in (got, exact))
    return float(got @ exact / (exact @ exact))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(300, 400), (120_000,), (6, 100, 200)])
def test_rounding_is_unbiased_and_repeats(dtype, shape):
    generator = torch.Generator().manual_seed(0)
    held = torch.randn(shape, generator=generator).to(dtype)
    held.view(-1)[:3] = torch.tensor([0.0, -0.0, torch.inf])
    assert round_stochastically(held.float(), dtype, "a").equal(held)
    held.view(-1)[2] = 1
    change = torch.finfo(dtype).eps / 50 * torch.randn(shape, generator=generator)
    exact = held.float() + change
    rounded = round_stochastically(exact, dtype, "a")
    assert share_kept({"": rounded.float() - held}, {"": change}) == pytest.approx(1, abs=0.1)
    assert ((rounded.float() - exact).abs() <= torch.finfo(dtype).eps * exact.abs() + 1e-7).all()
    assert rounded.equal(round_stochastically(exact, dtype, "a"))
    assert not rounded.equal(round_stochastically(exact, dtype, "b"))


@pytest.mark.parametrize(
    "make",
    [
        lambda weights: torch.optim.AdamW(weights, 1e-5, fused=True),  # with a second beta of 0.999
        lambda weights: torch.optim.SGD(weights, 1e-5, momentum=0.9),
        lambda weights: Adafactor(weights, 1e-5, relative_step=False, scale_parameter=False),
    ],
)
def test_an_optimizer_moves_bfloat16_weights_as_far_as_float32_ones(make, monkeypatch):
    monkeypatch.setattr(half_precision, "BUCKET", 30_000)
    generator, step = torch.Generator().manual_seed(0), 0
    start = [(0.1 * torch.randn(shape, generator=generator)).bfloat16() for shape in ((200, 200), (20_000,), (50, 90))]
    slopes = [torch.randn(weight.shape, generator=generator) for weight in start]
    wide, narrow = (
        [torch.nn.Parameter(w.to(dtype, copy=True)) for w in start] for dtype in (torch.float, torch.bfloat16)
    )
    narrow[2].data = narrow[2].data.float()  # as an adapter beside a trained embedding
    plain, ours = make(wide), make(narrow)
    half_precision.keep_small_updates(ours, lambda: step)
    for step in range(100):
        for exact, weight, slope in zip(wide, narrow, slopes, strict=True):
            weight.grad = (slope * 0.97**step).to(weight.dtype)
            exact.grad = weight.grad.float().clone()
        plain.step()
        ours.step()
    assert narrow[2].equal(wide[2])
    for first, exact, weight in zip(start, wide, narrow, strict=True):
        assert share_kept({"": weight.data.float() - first}, {"": exact.data - first}) == pytest.approx(1, abs=0.03)
    if isinstance(plain, torch.optim.AdamW):
        moment, exact = ours.state[narrow[0]]["exp_avg_sq"], plain.state[wide[0]]["exp_avg_sq"]
        assert moment.dtype == torch.bfloat16 and moment.float().sum() / exact.sum() == pytest.approx(1, abs=0.01)


@pytest.fixture
def narrow_model(tmp_path):
    tiny.model("qwen2", wide=True).bfloat16().save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(4))
    return tmp_path / "model"


def words(method, model, flags):
    common = "--adam_epsilon 1e-8 --per_device_train_batch_size 2 --gradient_accumulation_steps 2"
    return running.argv(method, model, model.parent / "rows.jsonl", f"{common} {flags}")


def changes(words):
    trainer = running.build(words)
    trained = {
        name: weight for name, weight in trainer.runner.models.trained.named_parameters() if weight.requires_grad
    }
    start = {name: weight.detach().float().clone() for name, weight in trained.items()}
    trainer.train()
    return {name: weight.detach().float() - start[name] for name, weight in trained.items()}


@pytest.mark.parametrize(
    ("method", "flags"),
    [
        ("sft", "--tuner_type full --learning_rate 1e-5"),
        ("dpo", "--tuner_type full --learning_rate 1e-6"),
        ("sft", "--modules_to_save embed_tokens lm_head --learning_rate 1e-5"),
    ],
)
def test_a_bfloat16_run_learns_what_a_float32_run_does(narrow_model, method, flags):
    exact, got = (
        changes(words(method, narrow_model, f"{flags} --max_steps 8 --torch_dtype {dtype} --bf16 false"))
        for dtype in ("float32", "bfloat16")
    )
    whole = {name: change for name, change in exact.items() if "lora_" not in name}
    assert share_kept(got, whole) == pytest.approx(1, abs=0.1)


def test_norms_and_the_critic_move_and_a_resumed_run_ends_the_same(narrow_model):
    flags = "--tuner_type full --torch_dtype bfloat16 --bf16 false --learning_rate 3e-4 --max_steps 4"
    flags += " --save_strategy steps --save_steps 2 --add_version false"
    moved = changes(words("ppo", narrow_model, flags))
    for model in ("actor", "critic"):
        assert any(change.any() for name, change in moved.items() if name.startswith(model) and "norm" in name)
    running.assembled(
        words("ppo", narrow_model, f"{flags} --output_dir b --resume_from_checkpoint out/checkpoint-2")
    ).train()
    first, second = (running.weights(Path(folder, "checkpoint-4")) for folder in ("out", "b"))
    assert all(first[name].equal(second[name]) for name in first)


def test_ranks_round_alike(narrow_model, tmp_path):
    flags = "--tuner_type full --torch_dtype bfloat16 --bf16 false --learning_rate 1e-4 --max_steps 3"
    ((first,), (second,)), _ = running.on_ranks(changes, [words("sft", narrow_model, flags)], tmp_path)
    assert all(first[name].equal(second[name]) for name in first) and any(change.any() for change in first.values())


def test_every_route_merges_to_the_same_weights_which_keep_the_adapters_effect(narrow_model):
    flags = "--torch_dtype bfloat16 --learning_rate 2e-5 --max_steps 3 --save_strategy steps --add_version false"
    run = running.assembled(words("sft", narrow_model, flags))
    run.train()
    assert main(["export", "--adapters", "out/checkpoint-3", "--merge_lora", "true", "--output_dir", "merged"]) == 0
    exported = AutoModelForCausalLM.from_pretrained("merged", dtype="auto")
    policy = causal_lm(run.trainer.model)
    sent = {name: weight for bucket in Weights(policy, None, False).buckets(True) for name, weight in bucket.items()}
    with merged_weights(policy, None, ()):
        sampled = {f"{name}.weight": layer.weight for name, layer in policy.named_modules() if name.endswith("_proj")}
    for name, weight in exported.state_dict().items():
        assert weight.dtype == torch.bfloat16 and weight.equal(sent[name]) and weight.equal(sampled.get(name, weight))

    base = AutoModelForCausalLM.from_pretrained(narrow_model, dtype=torch.float32)
    adapted = PeftModel.from_pretrained(copy.deepcopy(base), "out/checkpoint-3")
    rows = [tiny.tokenizer().apply_chat_template(row["messages"], return_dict=False) for row in tiny.rows(4)]

    @torch.no_grad()
    def log_probs(model):
        return torch.cat(
            [model(torch.tensor([ids])).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]] for ids in rows]
        )

    before = log_probs(base)
    kept = share_kept({"": log_probs(exported.float()) - before}, {"": log_probs(adapted) - before})
    assert kept == pytest.approx(1, abs=0.15)
