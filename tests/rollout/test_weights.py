"""What is sent to an engine, against peft's own merge; and lending memory."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from swiftrl.model.load import causal_lm
from swiftrl.model.rounding import round_stochastically
from swiftrl.rollout.offload import _blocks, model_tensors, offloaded, optimizer_tensors
from swiftrl.rollout.weights import Weights
from swiftrl.runs.clock import PhaseClock
from tests import tiny
from tests.running import argv, assert_close, build, weights


def sent(model, whole=True, apart=False):
    return {n: t for b in Weights(causal_lm(model), None, apart).buckets(whole) for n, t in b.items()}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("qwen2", {"use_rslora": True, "modules_to_save": ["norm", "lm_head"]}),
        ("qwen2", {"use_dora": True}),
        ("qwen2", {"target_modules": ["embed_tokens", "v_proj"]}),
        ("moe", {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
)
def test_merged_weights_are_a_merged_checkpoints_and_leave_the_model_alone(family, settings, model_folder, tmp_path):
    base = tiny.hf.AutoModelForCausalLM.from_pretrained(model_folder(family))
    model = tiny.perturb(get_peft_model(base, LoraConfig(**{"r": 4, "target_modules": "all-linear"} | settings)))
    before = copy.deepcopy(model.state_dict())
    got = sent(model)
    assert all(tensor.equal(before[name]) for name, tensor in model.state_dict().items())
    changing = sent(model, whole=False)
    got, changing = copy.deepcopy((got, changing))
    model.merge_and_unload().save_pretrained(tmp_path)
    expected, original = weights(tmp_path), weights(tmp_path / model_folder(family))
    assert got.keys() == expected.keys()
    for name, weight in expected.items():
        assert_close(got[name], weight, name)
    assert {name for name in expected if not expected[name].equal(original[name])} <= changing.keys() < got.keys()


def test_half_precision_is_rounded_once():
    model = tiny.model("qwen2", lora=True)
    layer = causal_lm(model).model.layers[0].mlp.up_proj
    layer.base_layer.bfloat16()
    update = layer.lora_B["default"].weight.double() @ layer.lora_A["default"].weight.double() * 2
    got = sent(model)["model.layers.0.mlp.up_proj.weight"]
    exact = (layer.base_layer.weight.double() + update).detach().float()
    assert (got != round_stochastically(exact, torch.bfloat16, "model.layers.0.mlp.up_proj.weight")).sum() <= 1


def test_adapters_apart_carry_their_scale():
    model = tiny.model("qwen2", lora=True)
    apart, merged, path = sent(model, apart=True), sent(model), "model.layers.1.self_attn.v_proj"
    update = apart[f"{path}.lora_B.weight"] @ apart[f"{path}.lora_A.weight"]
    assert_close(apart[f"{path}.weight"] + update, merged[f"{path}.weight"])
    assert all(".lora_" in name for name in sent(model, whole=False, apart=True))


def test_quantised_weights_travel_as_the_trainer_computes_with_them(model_folder, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(4))
    model = tiny.perturb(build(argv("sft", model_folder("qwen2", wide=True), rows, "--quant_bits 4")).model).eval()
    plain, ids = tiny.model("qwen2", wide=True), torch.arange(10, 20)[None]
    plain.load_state_dict(sent(model))
    with torch.no_grad():
        assert_close(plain(input_ids=ids).logits, model(input_ids=ids).logits)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_parked_tensors_hold_no_memory_and_come_back_with_their_views(device):
    model = tiny.model("llama").to(device)
    optimizer, ids = torch.optim.AdamW(model.parameters()), torch.arange(8, device=device)[None]
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    held = {"model": model_tensors([model]), "optimizer": optimizer_tensors(optimizer, [model])}
    assert sum(t.numel() for t in held["optimizer"]) == 2 * model.num_parameters()
    for what, other in (("model", "optimizer"), ("optimizer", "model")):
        before, view, clock = [tensor.clone() for tensor in held[what]], held[what][0][1:], PhaseClock()
        with offloaded(held[what], torch.device(device), clock, collect=True):
            sizes = {name: {t.untyped_storage().nbytes() for t in tensors} for name, tensors in held.items()}
        assert sizes[what] == {0} and 0 not in sizes[other]
        assert all(map(torch.equal, held[what], before)) and view.equal(before[0][1:])
        assert clock.take().keys() == {"offload"}


def test_offloaded_bytes_are_pinned_in_sizes_that_torch_does_not_round_up():
    weight = torch.zeros(18944, 7, dtype=torch.bfloat16)
    sizes = [len(block) for block in _blocks(weight.untyped_storage(), weight.device)]
    assert sum(sizes) == weight.nbytes and all(size.bit_count() == 1 for size in sizes)
