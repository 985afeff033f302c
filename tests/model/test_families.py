"""What is special to a family, apart from its forward pass."""

import json
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from swiftrl.cli import main
from swiftrl.packing.forward import use_mode
from swiftrl.packing.mode import PADDED
from tests import tiny
from tests.running import argv, build, logged, weights

SAVED = "--save_strategy steps --save_steps 1 --add_version false"


@pytest.fixture
def rows(tmp_path):
    return tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(8))


def adapted(model):
    return {name.rpartition(".")[2] for name, module in model.named_modules() if hasattr(module, "lora_A")}


@pytest.mark.parametrize(
    ("family", "kept", "left_out"),
    [
        ("nemotron_h", "in_proj", "out_proj"),
        ("granite_hybrid", "in_proj", "out_proj"),
        ("deepseek_v4", "o_b_proj", "o_a_proj"),
        ("llama4", "gate_proj", "router"),
    ],
)
def test_default_lora_leaves_out_what_it_cannot_adapt(family, kept, left_out, model_folder, rows):
    names = adapted(build(argv("sft", model_folder(family), rows)).model)
    assert kept in names and left_out not in names


def test_a_target_that_peft_refuses_is_refused_before_the_weights_load(model_folder, rows, capsys):
    assert main(argv("sft", model_folder("nemotron_h"), rows, "--target_modules in_proj out_proj")) == 2
    assert "'out_proj' is incompatible" in capsys.readouterr().err and not Path("out").exists()


def test_a_run_that_adapted_mambas_out_proj_resumes_with_it(model_folder, rows):
    """The released version's all-linear did that."""
    folder = model_folder("granite_hybrid")
    linear = "in_proj out_proj q_proj k_proj v_proj o_proj shared_mlp.input_linear shared_mlp.output_linear"
    assert main(argv("sft", folder, rows, f"{SAVED} --max_steps 2 --target_modules {linear}")) == 0
    for file in Path("out").rglob("args.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"target_modules": ["all-linear"]}))
    resumed = f"{SAVED} --max_steps 2 --resume_from_checkpoint out/checkpoint-1 --output_dir resumed"
    assert main(argv("sft", folder, rows, resumed)) == 0
    ours, theirs = (weights(Path(run, "checkpoint-2")) for run in ("resumed", "out"))
    assert ours.keys() == theirs.keys() and all(ours[name].equal(theirs[name]) for name in theirs)


def test_mambas_fused_kernel_is_not_given_an_adapted_layer(monkeypatch):
    from transformers.models.granitemoehybrid import modeling_granitemoehybrid as modeling

    calls = []
    monkeypatch.setattr(modeling, "mamba2_split_conv1d_scan_combined", lambda *args, **kwargs: calls.append(1))
    for model in (tiny.model("granite_hybrid", lora=True).get_base_model(), tiny.model("granite_hybrid")):
        assert not calls
        use_mode(model, PADDED)
        model.train()(input_ids=torch.ones(1, 5, dtype=torch.long), use_cache=False)
    assert calls


def test_gpt_oss_trains_and_exports_from_its_published_format(rows):
    """In MXFP4 a byte holds two weights, and 32 weights share a power of two. The code 2 is 1.0, and 9 is -0.5."""
    model = tiny.model("gpt_oss", wide=True)
    model.save_pretrained("mxfp4")
    tiny.tokenizer().save_pretrained("mxfp4")
    stored, plain = weights(Path("mxfp4")), {}
    for name in [name for name in stored if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        stored[f"{name}_blocks"] = torch.full((experts, outputs, inputs // 32, 16), 0x92, dtype=torch.uint8)
        stored[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 127 - 4, dtype=torch.uint8)
        plain[name] = (torch.tensor([1.0, -0.5]).repeat(inputs // 2) / 16)[:, None].expand(experts, inputs, outputs)
    save_file(stored, "mxfp4/model.safetensors", {"format": "pt"})
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.config.save_pretrained("mxfp4")

    assert main(argv("dpo", "mxfp4", rows, f"{SAVED} --max_steps 1 --tuner_type full --output_dir full")) == 0
    assert logged(Path("full"), "loss") == [pytest.approx(math.log(2))]  # so the reference equals the policy
    assert main(argv("sft", "mxfp4", rows, f"{SAVED} --max_steps 1")) == 0
    assert main(["export", "--adapters", "out/checkpoint-1", "--merge_lora", "true", "--output_dir", "merged"]) == 0
    assert "quantization_config" not in json.loads(Path("merged/config.json").read_text())
    merged = weights(Path("merged"))
    assert all(merged[name].equal(weight) for name, weight in plain.items())
    assert weights(Path("full/checkpoint-1")).keys() == merged.keys()


@pytest.mark.parametrize("family", ["gemma4_e2b", "gpt_oss"])
def test_sdpa_can_be_asked_of_a_model_with_a_part_that_lacks_it(family, model_folder, vision_folder, rows):
    folder = model_folder(family) if family in tiny.CONFIGS else vision_folder(family)
    assert build(argv("sft", folder, rows, "--attn_impl sdpa")).runner.mode.share_prefix
