"""Other people's files and other tools' folders, around export and infer."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from swiftrl.cli import main
from swiftrl.commands.encoding import open_trained
from swiftrl.export.served import write_served
from swiftrl.options.parser import parse
from tests import tiny
from tests.running import argv, build

IDS = torch.arange(2, 40)[None]


def export(flags):
    return main(f"export --merge_lora true --output_dir merged {flags}".split())


def names(folder):
    return {path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file()}


def test_an_export_replaces_all_of_the_model_and_nothing_else(trained, capsys):
    line = f"--adapters {trained()} --exist_ok true"
    assert export(f"{line} --max_shard_size 20KB") == 0
    mine = {"model_v1_backup.safetensors", "old/model.safetensors", "notes.json"}
    Path("merged/old").mkdir()
    for name in (*mine, "added_tokens.json", "pytorch_model.bin", "model.safetensors-00001-of-000163.safetensors"):
        Path("merged", name).write_text("{}")
    assert export(f"{line} --output_dir fresh") == export(line) == 0
    assert names("merged") == names("fresh") | mine and "README" not in capsys.readouterr().err

    card = Path("merged/README.md")
    card.write_text(edited := card.read_text().replace("## Use", "It scores 71.\n\n## Use"))
    assert export(line) == 0 and card.read_text() == edited
    assert export(f"{line} --output_dir out") == 2 and "a run's records" in capsys.readouterr().err
    Path("merged/config.json").write_text('{"port": 80}')
    assert export(line) == 2 and "is not a model's" in capsys.readouterr().err


def test_an_upload_spares_other_files_and_can_be_used_by_name(trained, model_folder, monkeypatch, rows):
    base = Path("hub/models--org--base/snapshots/abc").absolute()
    shutil.copytree(model_folder(), base)
    checkpoint = trained("--system Brief", model=base)
    Path("theirs.md").write_text("By hand.")
    with mock.patch("swiftrl.export.hub.HfApi", autospec=True) as client:
        api = client.return_value
        api.create_repo.return_value, api.hf_hub_download.return_value = SimpleNamespace(repo_id="me/it"), "theirs.md"
        api.list_repo_files.return_value = ["README.md", "model.safetensors", "model_old/model.safetensors"]
        api.upload_folder.side_effect = lambda folder_path, **_: shutil.copytree(folder_path, "uploaded")
        assert (
            main(f"export --adapters {checkpoint} --push_to_hub true --hub_model_id me/it --exist_ok true".split()) == 0
        )
    sent = api.upload_folder.call_args.kwargs
    assert sent["delete_patterns"] == ["model.safetensors"] and "README.md" not in sent["allow_patterns"]
    assert json.loads(Path("uploaded/adapter_config.json").read_text())["base_model_name_or_path"] == "org/base"
    assert not [file for file in Path("uploaded").iterdir() if str(Path.cwd()).encode() in file.read_bytes()]

    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, **_: {"me/it": str(Path("uploaded").absolute())}[name]
    )
    shutil.copytree(base, "org/base")
    before = names("uploaded")
    assert main(f"infer --adapters me/it --val_dataset {rows} --max_new_tokens 2".split()) == 0
    (completions,) = Path("result/base/infer_result").iterdir()
    assert tiny.read_jsonl(completions)[0]["messages"][0] == {"role": "system", "content": "Brief"}
    assert main(["export", "--adapters", "me/it", "--merge_lora", "true"]) == 0
    assert Path("output/it-merged/model.safetensors").exists() and names("uploaded") == before


def adapter(model, folder, args=None, **settings):
    """As PEFT saves it for another tool. Returns its logits."""
    adapted = tiny.perturb(get_peft_model(model, LoraConfig(target_modules=["q_proj", "k_proj"], **settings))).eval()
    adapted.save_pretrained(folder)
    if args:
        Path(folder, "args.json").write_text(json.dumps({"swift_version": "4.6.0", **args}))
    return adapted(IDS).logits


def assert_exported(expected):
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("merged")(IDS).logits, expected, atol=1e-4, rtol=0)


def test_ms_swifts_rope_scaling_is_applied_and_its_template_named(model_folder, rows, capsys):
    config = AutoConfig.from_pretrained(model_folder())
    config.rope_parameters |= {"rope_type": "linear", "factor": 4.0}
    args = {"template": "default", "rope_scaling": {"type": "linear", "factor": 4.0}, "max_model_len": 1024}
    expected = adapter(AutoModelForCausalLM.from_pretrained(model_folder(), config=config), "theirs", args)
    assert export("--adapters theirs") == 0 and "template `default`" in capsys.readouterr().err
    assert_exported(expected)
    assert AutoConfig.from_pretrained("merged").max_position_embeddings == 1024
    config = build(argv("sft", model_folder(), rows, "--adapters theirs")).model.config
    assert (config.rope_parameters["factor"], config.max_position_embeddings) == (4, 1024)


@pytest.mark.parametrize("tool", ["ms-swift", "LLaMA-Factory"])
def test_a_padded_vocabulary_opens(tool, model_folder, rows):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(model_folder()), tiny.tokenizer()
    tokenizer.add_tokens(["<glad>"], special_tokens=True)
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=128 if tool == "ms-swift" else 64)
    args = {"new_special_tokens": ["<glad>"]} if tool == "ms-swift" else None
    expected = adapter(model, "theirs", args, modules_to_save=["embed_tokens", "lm_head"] if args else None)
    if not args:
        tokenizer.save_pretrained("theirs")
    assert export("--adapters theirs") == 0
    assert_exported(expected)
    assert main(argv("sft", model_folder(), rows, "--adapters theirs --max_steps 1")) == 0
    assert AutoTokenizer.from_pretrained("merged").encode("<glad>") == [len(tokenizer) - 1]


def test_llama_factorys_reward_model_is_not_taken_for_a_language_model(model_folder, capsys):
    adapter(AutoModelForCausalLM.from_pretrained(model_folder()), "theirs")
    save_file({"v_head.summary.weight": torch.ones(1, 32)}, "theirs/value_head.safetensors")
    assert export("--adapters theirs") == 2 and "value_head.safetensors" in capsys.readouterr().err
    Path("theirs/trainer_state.json").write_text('{"log_history": [{"loss": 1, "reward": 0.5}]}')  # PPO's policy
    assert export("--adapters theirs") == 0


def test_modelscope_is_asked_for_no_more_weights_than_are_used(model_folder, rows, monkeypatch):
    download = mock.Mock(return_value=model_folder())
    monkeypatch.setitem(sys.modules, "modelscope", SimpleNamespace(__spec__=json.__spec__, snapshot_download=download))
    for line, has_weights in (("plan sft", False), ("data", False), ("sft --max_steps 1 --save_strategy no", True)):
        download.reset_mock()
        assert main(f"{line} --model ms::a/b --dataset {rows} --use_cpu true --write_report false".split()) == 0
        left_out = [set(call.kwargs["ignore_patterns"]) for call in download.call_args_list]
        assert all({"*.pth", "*.gguf", "consolidated*"} <= patterns for patterns in left_out)
        assert any("*.safetensors" not in patterns for patterns in left_out) == has_weights


def test_a_developer_message_replaces_the_runs_system_prompt(model_folder):
    options = parse(["deploy", "--model", model_folder(), "--system", "Brief"])
    Path("served").mkdir()
    write_served(*open_trained(options), Path("served"))
    messages = [{"role": "developer", "content": "Long"}, *tiny.chat("q")]
    text = AutoTokenizer.from_pretrained("served").apply_chat_template(messages, tokenize=False)
    assert text.startswith("<|im_start|>system\nLong<|im_end|>") and "Brief" not in text
