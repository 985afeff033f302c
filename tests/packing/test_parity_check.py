import random

import pytest
import torch

from swiftrl.errors import UserError
from swiftrl.model.load import causal_lm
from swiftrl.packing import attention, long_probe
from swiftrl.packing.forward import use_mode
from swiftrl.packing.long_probe import LongProbe
from swiftrl.packing.mode import PADDED, ForwardMode
from swiftrl.packing.parity_check import select_mode, varlen_problem
from swiftrl.rollout.sampler import Sampler
from tests import tiny
from tests.packing import faults

SHARED, VARLEN = ForwardMode(True, True), ForwardMode(True, True, varlen=True)


def verdict(model, wanted=SHARED):
    return select_mode(model, wanted, 0.7)


def varlen_by_its_contract(
    q, k, v, q_edges, k_edges, most_q, most_k, *, scale, window_size, enable_gqa=True, shift=True
):
    """What torch documents for its CUDA kernel, so that the arguments we build for it can be checked on a CPU."""
    assert q_edges.dtype == k_edges.dtype == torch.int32
    assert (most_q, most_k) == (q_edges.diff().max(), k_edges.diff().max())
    assert window_size[1] == 0
    if enable_gqa:
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))
    outputs = []
    for qs, ks, vs in zip(
        q.split(q_edges.diff().tolist()), *(x.split(k_edges.diff().tolist()) for x in (k, v)), strict=True
    ):
        back = torch.arange(len(qs))[:, None] + shift * (len(ks) - len(qs)) - torch.arange(len(ks))
        hidden = (back < 0) | ((back > window_size[0]) & (window_size[0] >= 0))
        weights = (torch.einsum("qhd,khd->hqk", qs, ks) * scale).masked_fill(hidden, -torch.inf).softmax(-1)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, vs))
    return torch.cat(outputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mistral", "gemma3", "moe", "gpt2"])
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


def test_capped_attention_falls_back_to_eager():
    model = tiny.model("gemma2")
    mode, reason = verdict(model)
    assert (mode, model.config._attn_implementation) == (PADDED, "eager")
    assert "softcap" in reason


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


def test_a_head_that_the_chunked_loss_would_bypass_is_refused():
    model = tiny.model("llama")
    model.lm_head.register_forward_hook(lambda module, args, output: output * 3)
    with pytest.raises(UserError, match="output head"):
        verdict(model)


@pytest.mark.parametrize("family", ["qwen3", "mistral"])
def test_the_varlen_arguments_describe_the_same_attention(family, monkeypatch):
    monkeypatch.setattr(attention, "varlen_attn", varlen_by_its_contract)
    assert verdict(tiny.model(family), VARLEN) == (VARLEN, None)


def test_a_kernel_that_misbehaves_or_is_missing_gives_way_to_sdpa(monkeypatch):
    mode, reason = verdict(tiny.model("llama"), VARLEN)
    assert mode == SHARED
    assert "failed with" in reason

    monkeypatch.setattr(attention, "varlen_attn", lambda *a, **k: varlen_by_its_contract(*a, **k, shift=False))
    assert verdict(tiny.model("llama"), VARLEN)[0] == SHARED
    assert varlen_problem(4, 2, 8, torch.device("cpu"), torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "qwen3", "mistral"])
def test_a_gpu_takes_its_fastest_path(family, dtype):
    wanted = ForwardMode(True, True, attention.has_varlen(torch.device("cuda"), dtype))
    assert verdict(tiny.model(family).to("cuda", dtype), wanted) == (wanted, None)
