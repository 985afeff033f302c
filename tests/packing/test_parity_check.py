import random

import pytest
import torch

from swiftrl.errors import UserError
from swiftrl.model import families
from swiftrl.model.load import causal_lm
from swiftrl.packing import attention, attention_interface, long_probe
from swiftrl.packing.forward import use_mode
from swiftrl.packing.long_probe import LongProbe
from swiftrl.packing.mode import PADDED, ForwardMode
from swiftrl.packing.parity_check import select_mode, varlen_problem
from swiftrl.rollout.sampler import Sampler
from tests import flash_attention, tiny
from tests.packing import faults

SHARED, VARLEN = ForwardMode(True, True), ForwardMode(True, True, varlen=True)


def verdict(model, wanted=SHARED):
    return select_mode(model, wanted, 0.7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mistral", "gemma3", "moe", "gpt2", *tiny.MECHANISMS])
def test_ordinary_models_pass_and_are_left_as_they_were(family, dtype):
    model = tiny.model(family).to(dtype).train()
    states = torch.get_rng_state(), random.getstate()
    assert verdict(model) == (SHARED, None)
    assert model.training
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", faults.PACKING)
def test_a_planted_fault_is_caught(fault, dtype, monkeypatch):
    faults.PACKING[fault](monkeypatch)
    mode, reason = verdict(causal_lm(tiny.model("llama", lora=True)).to(dtype))
    assert mode < SHARED and "off by" in reason


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", faults.SAMPLER)
def test_a_fault_planted_in_the_sampler_is_caught(fault, dtype, monkeypatch):
    model = tiny.model("qwen3").to(dtype)
    use_mode(model, SHARED)
    assert Sampler(model, None, SHARED).self_check() is None
    faults.SAMPLER[fault](monkeypatch)
    assert "off by" in Sampler(model, None, SHARED).self_check()


def test_a_leak_that_is_smaller_than_rounding_is_caught():
    model = tiny.model("llama").to(torch.bfloat16)

    def leak(module, args, output):
        """From a packed row's first completion, which the plain model never has beside another."""
        return output + 0.02 * output[:, 205] if output.size(1) > 240 else output

    model.model.layers[0].mlp.register_forward_hook(leak)
    assert "one completion changes the others" in verdict(model)[1]


def test_a_fault_in_the_weight_gradients_alone_is_caught_in_a_mixture_of_experts():
    model = causal_lm(tiny.model("moe", lora=True)).to(torch.bfloat16)
    probe = LongProbe(model)
    use_mode(model, SHARED)
    assert probe.problem(SHARED) is None
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        weight.register_hook(lambda gradient: gradient / 2)
    assert "its weight gradients are off by 5" in probe.problem(SHARED)


def test_a_fault_that_shows_only_in_train_mode_is_caught():
    model = tiny.model("llama")
    model.model.layers[0].mlp.register_forward_hook(
        lambda mlp, args, output: output.cumsum(1) if mlp.training else None
    )
    assert verdict(model)[0] == PADDED


def test_long_rows_pass_through_one_layer_of_each_type_and_the_last():
    config, ran = tiny.CONFIGS["gemma3"](), set()
    config.num_hidden_layers, config.layer_types = 6, ["sliding_attention", "sliding_attention", "full_attention"] * 2
    model = tiny.hf.AutoModelForCausalLM.from_config(config)
    for index, layer in enumerate(model.model.layers):
        layer.mlp.register_forward_hook(lambda *call, index=index: ran.add(index))
    probe = LongProbe(model)
    use_mode(model, SHARED)
    assert probe.problem(SHARED) is None and ran == {0, 2, 5}
    assert not any("forward" in vars(layer) or layer.gradient_checkpointing for layer in model.model.layers)
    assert all(weight.grad is None for weight in model.parameters())


def test_an_oom_on_long_rows_leaves_the_fast_path_on(monkeypatch, capsys):
    pack = long_probe.pack
    monkeypatch.setattr(long_probe, "pack", lambda rows, *args: torch.empty(2**50) if rows[1:] else pack(rows, *args))
    assert verdict(tiny.model("llama")) == (SHARED, None)
    assert "only short rows were checked" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", faults.RECURRENCE)
@pytest.mark.parametrize("family", ["hybrid", "granite_hybrid"])
@pytest.mark.parametrize("forgets_quickly", [False, True])
def test_a_fault_planted_in_a_recurrent_layer_is_caught(family, fault, dtype, forgets_quickly, monkeypatch):
    """In a layer that forgets quickly, each fault moves the model's results by less than rounding in bfloat16 does."""
    if forgets_quickly:
        monkeypatch.setattr(tiny, "lengthen_memory", lambda model: None)
    model = causal_lm(tiny.model(family, lora=True)).to(dtype)
    if fault == "no_handling":
        assert verdict(model) == (SHARED, None)
    faults.RECURRENCE[fault](monkeypatch)
    mode, reason = verdict(model)
    assert mode == (PADDED if fault == "no_handling" else ForwardMode(True, share_prefix=False))
    assert "off by" in reason or "recurrent layer" in reason


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sink_that_only_scales_the_output_is_caught(dtype, monkeypatch):
    """Its scores are right, and its gradients are not."""
    monkeypatch.setattr(attention, "varlen_attn", flash_attention.varlen_attn)
    model = causal_lm(tiny.model("gpt_oss", lora=True)).to(dtype)
    assert verdict(model, VARLEN) == (VARLEN, None)
    monkeypatch.setattr(attention, "add_sinks", faults.naive_sinks)
    assert verdict(model, VARLEN) == (SHARED, "variable-length attention differs from SDPA")


def test_a_recurrent_layer_of_an_unknown_class_is_padded(monkeypatch):
    monkeypatch.delitem(families.RECURRENT_CLASSES, "Qwen3_5GatedDeltaNet")
    assert verdict(tiny.model("hybrid")) == (PADDED, "its Qwen3_5GatedDeltaNet layers cannot be packed")


def test_an_unknown_layer_type_is_padded_with_the_models_own_attention():
    model = tiny.model("deepseek_v4")
    assert verdict(model) == (PADDED, "its compressed_sparse_attention layers cannot be packed")
    assert model.config._attn_implementation == "eager"


def test_a_leak_between_rows_is_measured_not_just_looked_up():
    model = tiny.model("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output.cumsum(dim=1))
    mode, reason = verdict(model)
    assert mode == PADDED
    assert "off by" in reason


def test_a_model_that_ignores_positions_is_packed_without_sharing():
    model = tiny.model("llama")

    def count_along_the_row(module, args, kwargs):
        return args, {"position_ids": torch.arange(args[0].size(1))[None]}

    model.model.rotary_emb.register_forward_pre_hook(count_along_the_row, with_kwargs=True)
    assert verdict(model)[0] == ForwardMode(True, share_prefix=False)


def test_a_window_that_is_only_in_the_mask_is_noticed_though_the_probe_is_shorter():
    model = tiny.model("llama")  # its attention is never told of a window
    model.config.sliding_window = 100
    mode, reason = verdict(model)
    assert mode == PADDED
    assert "sliding window" in reason


def test_chunks_that_are_only_in_the_mask_are_noticed_though_the_probe_is_shorter(monkeypatch):
    monkeypatch.setattr(attention_interface, "attention_chunk", lambda module: None)
    model = tiny.model("llama4")
    model.config.attention_chunk_size = 8192
    assert verdict(model) == (PADDED, "the size of its attention's chunks is not known")


def test_a_head_that_the_chunked_loss_would_bypass_is_refused():
    model = tiny.model("llama")
    model.lm_head.register_forward_hook(lambda module, args, output: output * 3)
    with pytest.raises(UserError, match="output head"):
        verdict(model)


@pytest.mark.parametrize("family", ["qwen3", "mistral", "llama4", "deepseek_v3"])
def test_the_varlen_arguments_describe_the_same_attention(family, monkeypatch):
    monkeypatch.setattr(attention, "varlen_attn", flash_attention.varlen_attn)
    assert verdict(tiny.model(family), VARLEN) == (VARLEN, None)


def test_a_kernel_that_misbehaves_or_is_missing_gives_way_to_sdpa(monkeypatch):
    mode, reason = verdict(tiny.model("llama"), VARLEN)
    assert mode == SHARED
    assert "failed with" in reason

    monkeypatch.setattr(attention, "varlen_attn", lambda *a, **k: flash_attention.varlen_attn(*a, **k, shift=False))
    assert verdict(tiny.model("llama"), VARLEN)[0] == SHARED
    assert varlen_problem(4, 2, 8, False, torch.device("cpu"), torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "qwen3", "mistral"])
def test_a_gpu_takes_its_fastest_path(family, dtype):
    wanted = ForwardMode(True, True, attention.has_varlen(torch.device("cuda"), dtype))
    assert verdict(tiny.model(family).to("cuda", dtype), wanted) == (wanted, None)
