"""The tuned layers against transformers' and PEFT's own, with adapters that are not zero."""

import random
from contextlib import nullcontext

import pytest
import torch
from peft import LoraConfig, get_peft_model

from swiftrl.kernels import gated, lora, norm, rotary
from swiftrl.kernels.install import apply_kernels, apply_layer_kernels
from swiftrl.model.checkpointing import set_checkpointing
from swiftrl.model.load import causal_lm
from swiftrl.packing.sequence import TokenSequence
from swiftrl.planning.meta_trace import TensorBytes
from tests import tiny
from tests.packing.test_forward import assert_outputs_alike, gradients, plain_outputs, random_groups, run
from tests.running import argv, assert_close, assert_same_steps, build, record, recorded

IDS = torch.arange(2, 42).view(2, 20)


@pytest.fixture(autouse=True)
def small_tensors_count_as_large(monkeypatch):
    monkeypatch.setattr(norm, "LARGE", 30 * tiny.SIZES["hidden_size"])


def tuned(model):
    apply_kernels(causal_lm(model))
    return model


def adapted(family="qwen2", **settings):
    config = LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | settings)
    return tiny.perturb(get_peft_model(tiny.model(family), config)).train()


def outcome(model):
    torch.manual_seed(5)
    logits = model(input_ids=IDS).logits.float()
    return {"logits": logits} | gradients(model, logits.log_softmax(-1)[..., 7].sum())


@pytest.mark.parametrize("with_lora", [True, False])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mistral", "gemma3", "moe", "glm4", "gpt2"])
def test_random_groups(family, with_lora):
    plain, model = tiny.model(family, with_lora), tuned(tiny.model(family, with_lora))
    for seed in range(4):
        assert_outputs_alike(
            model, plain, random_groups(random.Random(f"{family}{seed}"), range(9, 9 + 7 * seed)), seed
        )


@pytest.mark.parametrize("reentrant", [True, False])
def test_under_checkpointing(reentrant):
    plain, model = tiny.model("qwen3", lora=True), tuned(tiny.model("qwen3", lora=True))
    set_checkpointing(model.train(), True, {"use_reentrant": reentrant})
    model.enable_input_require_grads()
    batches = [random_groups(random.Random(seed)) for seed in (1, 2)]
    # Both forward passes run before either backward pass.
    sum(run(model, batch).values["log_probs"].sum() for batch in batches).backward()
    expected = gradients(plain, sum(plain_outputs(plain, batch)[0].sum() for batch in batches))
    for name, gradient in expected.items():
        assert_close(model.get_parameter(name).grad, gradient, name)


@pytest.mark.parametrize(
    "settings",
    [{"lora_dropout": 0.3}, {"use_rslora": True}, {"bias": "all"}, {"use_dora": True}, {"target_modules": ["up_proj"]}],
)
def test_kinds_of_adapter(settings):
    model = adapted(**settings)
    expected = outcome(model)
    with apply_layer_kernels(model):
        for name, value in outcome(model).items():
            assert_close(value, expected[name], name)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("mixed_precision", [False, True])
def test_gradients_arrive_in_one_order_whatever_else_is_in_the_graph(mixed_precision):
    """ZeRO-1 and ZeRO-2 add up the ranks' gradients in their order of arrival, and ranks' graphs differ."""
    model, arrived, orders = tuned(adapted()), [], set()
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weight.register_post_accumulate_grad_hook(lambda _, name=name: arrived.append(name))
    for count in range(8):
        waiting = [torch.ones((), requires_grad=True).exp() for _ in range(count)]
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed_precision):
            sum(waiting, model(input_ids=IDS).logits.float().sum()).backward()
        orders.add(tuple(arrived))
        arrived.clear()
    assert len(orders) == 1 and len(orders.pop()) == 28


def test_adapters_that_are_off_or_several():
    model = adapted()
    model.add_adapter("other", LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))

    def both():
        with model.disable_adapter():
            bare = model(input_ids=IDS).logits
        model.base_model.set_adapter(["default", "other"])
        return torch.stack([bare, model(input_ids=IDS).logits])

    expected = both()
    with apply_layer_kernels(model):
        assert_close(both(), expected)


@pytest.mark.parametrize(("weights", "mixed"), [(torch.float32, True), (torch.bfloat16, True), (torch.bfloat16, False)])
def test_half_precision_is_as_near_to_float32_as_pefts(weights, mixed):
    model = adapted()
    exact = outcome(model)
    for weight in model.parameters():
        weight.data = weight.data if weight.requires_grad else weight.data.to(weights)

    def error():
        with torch.autocast("cpu", torch.bfloat16) if mixed else nullcontext():
            got = outcome(model)
        return sum((got[name] - exact[name]).norm() / exact[name].norm() for name in exact)

    pefts = error()
    with apply_layer_kernels(model):
        assert 0 < error() < 1.25 * pefts


def test_fewer_activations_are_kept():
    model, kept = adapted(), []

    def saved_bytes(ids):
        with TensorBytes() as tracker:
            logits = model(input_ids=ids, use_cache=False).logits
        return tracker.live - logits.nbytes

    for change in (nullcontext, apply_layer_kernels):
        with change(model):  # the difference leaves out the scaled copies of the adapters' weights
            kept.append(saved_bytes(IDS.repeat(2, 1)) - saved_bytes(IDS))
    two_wide_tensors = 2 * IDS.numel() * tiny.SIZES["intermediate_size"] * 4
    assert kept[0] - kept[1] >= 0.9 * tiny.SIZES["num_hidden_layers"] * two_wide_tensors


def test_the_last_mlp_sees_only_tokens_that_predict_a_scored_one():
    model, seen = tuned(tiny.model("llama")), []
    for layer in model.model.layers:
        layer.mlp.up_proj.register_forward_hook(lambda module, args, output: seen.append(output.size(1)))
    run(model, [TokenSequence.from_completion(row[:17], row[17:]) for row in IDS.tolist()])
    assert seen == [38, 6]


def test_only_an_mlp_that_is_written_like_llamas_is_replaced():
    suits = {family: gated.suits(tiny.model(family).model.layers[0]) for family in ("qwen3", "gemma3", "glm4", "moe")}
    assert suits == {"qwen3": True, "gemma3": True, "glm4": False, "moe": False}


def test_only_norms_and_rotary_embeddings_that_compute_like_ours_are_replaced():
    def kinds(family):
        layer = tiny.model(family).model.layers[-1]
        return (
            norm.is_llamas(layer.input_layernorm),
            norm.is_gemmas(layer.input_layernorm),
            rotary.suits(layer.self_attn),
        )

    assert kinds("qwen3") == (True, False, True) and kinds("gemma3") == kinds("hybrid") == (False, True, True)
    assert kinds("glm4") == (True, False, False)  # it rotates neighbouring pairs


def test_the_flag_and_the_fallback(model_folder, tmp_path, monkeypatch, capsys):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(8))

    def train(flags=""):
        trainer = build(argv("dpo", model_folder(), rows, f"--max_steps 2 --per_device_train_batch_size 2 {flags}"))
        return any("forward" in vars(module) for module in filter(lora.suits, trainer.model.modules())), record(trainer)

    (on, steps), (off, expected) = train(), train("--tuned_layers false")
    assert on and not off and "tuned layers" not in capsys.readouterr().err
    assert_same_steps(steps, expected)

    monkeypatch.setattr(gated, "forward", lambda layer, x: x)
    on, steps = train()
    assert not on and "cannot take the tuned layers" in capsys.readouterr().err
    assert_same_steps(steps, expected)


def test_a_tuned_layer_with_a_wrong_gradient_is_taken_out(model_folder, tmp_path, monkeypatch, capsys):
    rows, forward = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(8)), gated.forward
    monkeypatch.setattr(gated, "forward", lambda layer, x: forward(layer, x.detach()))
    build(argv("sft", model_folder(), rows))
    assert "cannot take the tuned layers: on long rows its input gradients" in capsys.readouterr().err


def test_label_smoothing_under_checkpointing(model_folder, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(8))
    flags = "--max_steps 1 --per_device_train_batch_size 4 --label_smoothing_factor 0.1 --gradient_checkpointing true"
    assert_same_steps(
        *(recorded(argv("sft", model_folder(), rows, f"{flags} --tuned_layers {on}")) for on in (True, False))
    )


def test_a_separate_reference_scores_in_the_policys_mixed_precision(model_folder, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(8))
    flags = f"--max_steps 1 --per_device_train_batch_size 4 --bf16 true --ref_model {model_folder()}"
    trainer, precisions = build(argv("dpo", model_folder(), rows, flags)), []
    for model in trainer.runner.models.all:
        attention = causal_lm(model).model.layers[0].self_attn
        attention.register_forward_hook(lambda module, args, output: precisions.append(output[0].dtype))
    trainer.train()
    assert len(precisions) >= 2 and set(precisions) == {torch.bfloat16}
