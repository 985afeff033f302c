import json
import shlex
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers as hf
from huggingface_hub import ModelCard
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from swiftrl.cli import main
from tests import tiny
from tests.distributed.test_zero import ZERO3
from tests.inference import plain
from tests.running import argv, assembled, assert_close, on_ranks
from tests.trained import SAVED


def export(flags):
    return main(["merge-lora", *shlex.split(str(flags))])


def assert_exports_the_same(base, checkpoint, **settings):
    is_adapter = (checkpoint / "adapter_config.json").exists()
    assert export(f"--{'adapters' if is_adapter else 'model'} {checkpoint}") == 0
    merged = Path(f"{checkpoint}-merged")
    given = plain.about_an_image(merged) if (merged / "processor_config.json").exists() else None
    expected = plain.logits(plain.load(base, checkpoint, **settings) if is_adapter else plain.load(checkpoint), given)
    assert (expected - plain.logits(plain.load(base, **settings), given)).abs().max() > 0.02
    assert_close(plain.logits(plain.load(merged), given), expected)
    assert not [*merged.glob("adapter*"), *merged.glob("*.pt"), *merged.parent.glob(".exporting*")]
    return merged


@pytest.mark.parametrize(("flags", "shards"), [("", ""), ("--tuner_type full", "--max_shard_size 50KB")])
def test_weights_that_transformers_skips_are_kept(flags, shards, model_folder, tmp_path):
    shutil.copytree(model_folder("hybrid"), "base")
    skipped = {"mtp.fc.weight": torch.randn(4, 8), "mtp.layers.0.mlp.up_proj.weight": torch.randn(4, 2).bfloat16()}
    stored = load_file("base/model.safetensors") | skipped
    save_file(stored, "base/model.safetensors", {"format": "pt"})
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(4))
    assert main(argv("sft", "base", rows, f"{flags} --max_steps 1 --save_strategy steps --add_version false")) == 0
    assert export(f"--{'model' if flags else 'adapters'} out/checkpoint-1 --output_dir merged {shards}") == 0

    files = json.loads(Path("merged/model.safetensors.index.json").read_text())["weight_map"]
    assert files.keys() == stored.keys() and {*files.values()} == {f.name for f in Path("merged").glob("*.safetensors")}
    assert all(load_file(Path("merged", files[name]))[name].equal(weight) for name, weight in skipped.items())
    # A model that replaces it takes them away too.
    assert export(f"--model {model_folder()} --output_dir merged --exist_ok true") == 0
    assert [file.name for file in Path("merged").glob("*safetensors*")] == ["model.safetensors"]


@pytest.mark.parametrize(
    ("family", "flags", "tied"),
    [
        ("llama", "", True),
        ("llama", "--tuner_type full", True),
        ("llama", "--modules_to_save embed_tokens lm_head", False),
        ("llama", "--modules_to_save embed_tokens", False),
        ("llama", "--target_modules all-linear all-embedding", False),
        ("qwen2", "--use_dora true --use_rslora true --lora_bias all", False),
        ("qwen2", "--init_weights pissa", False),
        ("qwen2", "--init_weights pissa_niter_4", False),
        ("gpt2", "", True),
        ("moe", "--target_parameters gate_up_proj down_proj", False),
    ],
)
def test_an_export_has_the_checkpoints_logits(trained, model_folder, family, flags, tied):
    merged = assert_exports_the_same(model_folder(family), trained(flags, model_folder(family)))
    assert hf.AutoConfig.from_pretrained(merged).tie_word_embeddings == tied


@pytest.mark.parametrize("flags", ["--freeze_vit false --freeze_aligner false", "--tuner_type full --max_pixels 600"])
def test_so_has_a_vision_models(trained, seeing, flags):
    merged = assert_exports_the_same(seeing[0], trained(flags, *seeing))
    assert (hf.AutoProcessor.from_pretrained(merged).image_processor.size["longest_edge"] == 600) == ("600" in flags)


def train(words):
    assembled(words).trainer.train()


def test_and_one_from_zero3(model_folder, rows, seeing, tmp_path):
    runs = [(model, data, tuner) for model, data in ((model_folder(), rows), seeing) for tuner in ("lora", "full")]
    flags = [f"{SAVED} {ZERO3} --tuner_type {tuner} --output_dir {place}" for place, (*_, tuner) in enumerate(runs)]
    on_ranks(train, [argv("sft", *run[:2], own) for run, own in zip(runs, flags, strict=True)], tmp_path)
    for place, (model, *_) in enumerate(runs):
        assert_exports_the_same(model, tmp_path / str(place) / "checkpoint-2")


def test_a_qlora_adapter_is_merged_into_the_weights_that_it_saw(trained, model_folder):
    base = model_folder("qwen2", wide=True)
    checkpoint = trained("--quant_bits 4", base)
    assert export(f"--adapters {checkpoint} --output_dir merged") == 0
    bits = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    quantised = plain.load(base, checkpoint, quantization_config=bits, device_map="cpu")
    for module in quantised.modules():
        module.support_avx512bf16_for_cpu = False  # that kernel rounds to bfloat16
    expected = plain.logits(quantised)
    assert_close(plain.logits(plain.load("merged")), expected)
    assert (plain.logits(plain.load(base, checkpoint)) - expected).abs().max() > 0.05
    assert "quantization_config" not in Path("merged/config.json").read_text()


def test_a_base_that_is_stored_quantised(trained, model_folder, rows, capsys):
    bits = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    plain.load(model_folder("qwen2", wide=True), quantization_config=bits, device_map="cpu").save_pretrained("small")
    tiny.tokenizer().save_pretrained("small")
    checkpoint = trained(model="small")
    assert export(f"--adapters {checkpoint} --output_dir merged") == 0
    quantised = plain.load("small", checkpoint)
    for module in quantised.modules():
        module.support_avx512bf16_for_cpu = False
    assert_close(plain.logits(plain.load("merged")), plain.logits(quantised))
    assert main(f"infer --adapters {checkpoint} --val_dataset {rows} --max_new_tokens 2".split()) == 0
    config = json.loads(Path("small/config.json").read_text()) | {"quantization_config": {"quant_method": "fp8"}}
    Path("small/config.json").write_text(json.dumps(config))
    assert export(f"--adapters {checkpoint}") == 2 and "Give the original" in capsys.readouterr().err


def test_sigterm_leaves_no_draft(trained):
    checkpoint = trained()
    with mock.patch("swiftrl.export.files.write_settings", lambda *_: signal.raise_signal(signal.SIGTERM)):
        assert export(f"--adapters {checkpoint} --output_dir new/merged") == 143
    assert not list(Path("new").iterdir())


def test_stacked_adapters_merge_in_order_and_none_counts_twice(trained, model_folder, capsys):
    first = trained("--use_dora true", out="first")  # DoRA's merge depends on what is beneath it
    assert export(f"--adapters {first} --output_dir one") == 0
    second = trained("--use_dora true --seed 1", "one", out="second")
    assert export(f"--adapters {first} {second} --output_dir both") == 0
    expected = plain.logits(plain.load("one", second))
    assert_close(plain.logits(plain.load("both")), expected)
    assert (plain.logits(plain.load(model_folder(), second, first)) - expected).abs().max() > 0.01
    continued = trained(f"--adapters {first}", out="continued")
    for flags in (
        f"--adapters {first} {continued}",
        f"--model one --adapters {continued}",
        f"--model both --adapters {second}",
    ):
        assert export(f"{flags} --output_dir twice") == 2 and "would count twice" in capsys.readouterr().err
    assert export(f"--model {model_folder()} --adapters {second} --output_dir other") == 0
    assert "was trained on" in capsys.readouterr().err


def test_an_adapter_on_a_tied_head_leaves_the_embeddings_alone(model_folder):
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["lm_head", "q_proj"])
    with pytest.warns(UserWarning):
        tiny.perturb(get_peft_model(plain.load(model_folder()), config)).save_pretrained("head")
        assert_exports_the_same(model_folder(), Path("head").resolve())


def test_a_reward_model_is_exported_as_a_classifier(trained, model_folder):
    checkpoint = trained(method="rm")
    assert export(f"--adapters {checkpoint} --output_dir merged") == 0
    base = hf.AutoModelForSequenceClassification.from_pretrained(model_folder(), num_labels=1)
    expected = plain.logits(PeftModel.from_pretrained(base, checkpoint).eval())
    assert_close(plain.logits(hf.AutoModelForSequenceClassification.from_pretrained("merged")), expected)
    assert hf.AutoConfig.from_pretrained("merged").architectures == ["LlamaForSequenceClassification"]


def test_it_carries_the_template_the_new_tokens_the_stop_ids_and_a_card(trained, tmp_path):
    base = tiny.model("qwen2")
    base.generation_config.eos_token_id = 5
    base.save_pretrained("base")
    tiny.tokenizer(None, eos="<|im_start|>").save_pretrained("base")
    Path("own.jinja").write_text(tiny.CHATML)
    system = "```\n<b>be brief</b>"
    flags = "--chat_template own.jinja --new_special_tokens '<new>' --modules_to_save embed_tokens lm_head "
    flags += f"--system '{system}'"
    assert export(f"--adapters {trained(flags, str(tmp_path / 'base'))} --output_dir merged --max_shard_size 50KB") == 0
    words, model = hf.AutoTokenizer.from_pretrained("merged"), plain.load("merged")
    assert words.chat_template == tiny.CHATML and words.encode("<new>") == [model.config.vocab_size - 1]
    assert sorted(model.generation_config.eos_token_id) == [0, 1, 5] and len(list(Path("merged").glob("model-*"))) > 1
    card = ModelCard.load("merged/README.md")
    assert card.data.tags == ["swiftrl", "sft"] and f"````text\n{system}\n````" in card.text and "steps: 2" in card.text
    assert json.loads(Path("merged/args.json").read_text())["system"] == system
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in Path("merged").iterdir())


def test_nothing_is_overwritten_unasked(trained, model_folder, capsys):
    checkpoint = trained()
    Path("merged").mkdir()
    for name in ("notes.txt", "model-00001-of-00002.safetensors"):
        Path("merged", name).write_text("mine")
    for flags, words in (
        ("merged", "--exist_ok"),
        ("merged/notes.txt --exist_ok true", "is a file"),
        (f"{model_folder()} --exist_ok true", "what is being exported"),
        ("merged/notes.txt/below", "cannot be written"),
    ):
        assert export(f"--adapters {checkpoint} --output_dir {flags}") == 2 and words in capsys.readouterr().err
    assert len(list(Path("merged").iterdir())) == 2
    assert export(f"--adapters {checkpoint} --output_dir merged --exist_ok true") == 0
    assert Path("merged/notes.txt").read_text() == "mine" and not list(Path("merged").glob("model-*"))
    assert_close(plain.logits(plain.load("merged")), plain.logits(plain.load(model_folder(), checkpoint)))


def test_an_adapter_that_would_add_nothing_or_is_cut_short_is_refused(trained, capsys):
    checkpoint = trained()
    assert main(["export", "--adapters", str(checkpoint)]) == 2 and "--merge_lora true" in capsys.readouterr().err
    file = checkpoint / "adapter_model.safetensors"
    renamed = {name.replace("layers", "blocks"): value.clone() for name, value in load_file(file).items()}
    file.write_bytes(file.read_bytes()[:-9])
    assert export(f"--adapters {checkpoint}") == 2 and "is not whole" in capsys.readouterr().err
    (checkpoint / "checkpoint.json").unlink()
    assert export(f"--adapters {checkpoint}") == 2 and "is damaged" in capsys.readouterr().err
    save_file(renamed, file)
    assert export(f"--adapters {checkpoint}") == 2 and "does not fit" in capsys.readouterr().err
    assert not Path(f"{checkpoint}-merged").exists()


def test_a_merge_that_changes_the_model_is_not_kept(trained, capsys):
    checkpoint = trained()
    with mock.patch("swiftrl.rollout.weights.merged_weight", lambda name, layer, weight, adapters: weight):
        assert export(f"--adapters {checkpoint} --output_dir merged") == 2
    assert "does not behave as the checkpoint" in capsys.readouterr().err and not Path("merged").exists()


def test_pushing(trained, capsys):
    checkpoint, sent = trained(), []
    line = f"export --adapters {checkpoint} --push_to_hub true --hub_model_id me/it --hub_private_repo true"
    line += " --commit_message mine"
    with mock.patch("swiftrl.export.hub.HfApi", autospec=True) as client:
        api = client.return_value
        api.create_repo.return_value, api.list_repo_files.return_value = SimpleNamespace(repo_id="me/it"), ["old"]
        api.upload_folder.side_effect = lambda folder_path, **_: sent.append({p.name for p in folder_path.iterdir()})
        assert main(line.split()) == 2 and "--exist_ok" in capsys.readouterr().err and not sent
        assert main(f"{line} --exist_ok true".split()) == main(f"{line} --exist_ok true --merge_lora true".split()) == 0
        api.create_repo.assert_called_with("me/it", private=True, exist_ok=True)
        assert api.upload_folder.call_args.kwargs["commit_message"] == "mine"
        api.repo_info.return_value.private = False
        assert (
            main(f"{line} --exist_ok true".split()) == 2 and "is public" in capsys.readouterr().err and len(sent) == 2
        )
        api.repo_info.return_value.private = True
        api.upload_folder.side_effect = OSError("no route")
        assert main(f"{line} --exist_ok true --merge_lora true".split()) == 2
    assert f"The model is in {checkpoint}-merged" in capsys.readouterr().err
    assert {"adapter_model.safetensors", "README.md", "tokenizer.json"} <= sent[0] and "optimizer.pt" not in sent[0]
    assert {"model.safetensors", "README.md", "chat_template.jinja"} <= sent[1]
