"""--rope_scaling reaches every model that reads the policy's tokens, and comes back from a checkpoint."""

import json
import shlex
from pathlib import Path

import pytest
import torch
import transformers as hf
from peft import PeftModel

from swiftrl.cli import main
from swiftrl.model.rope import rope_parameters
from swiftrl.model.source import open_config
from swiftrl.options.parser import parse
from tests import tiny
from tests.inference import plain
from tests.running import argv, assert_same_steps, recorded
from tests.trained import rows, trained  # noqa: F401

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
FLAGS = "--rope_scaling yarn --max_model_len 1000"


def scaled(folder, scaling=YARN):
    """A copy whose config has the scaling, as one would write it by hand."""
    config = hf.AutoConfig.from_pretrained(folder)
    config.rope_parameters.get("full_attention", config.rope_parameters).update(scaling)
    config.max_position_embeddings = 1024
    hf.AutoModelForCausalLM.from_pretrained(folder, config=config).save_pretrained("scaled")
    tiny.tokenizer().save_pretrained("scaled")
    return "scaled"


@pytest.mark.parametrize(("method", "family", "flags"), [("dpo", "gemma3", "--tuner_type full"), ("grpo", "qwen2", "")])
def test_training_is_that_of_a_model_with_the_scaling_in_its_config(method, family, flags, model_folder):
    long = [row | {"messages": tiny.chat("the cat " * 150 + row["solution"], "a")} for row in tiny.rows(4)]
    data = tiny.write_jsonl(Path("long.jsonl"), long)
    flags += " --max_steps 2 --gradient_accumulation_steps 4"
    got = recorded(argv(method, model_folder(family), data, f"{flags} {FLAGS}"))
    assert_same_steps(got, recorded(argv(method, scaled(model_folder(family)), data, flags)))
    assert max(got.trained_tokens) > 256


def test_an_adapter_brings_it_to_infer_export_and_further_training(trained, model_folder, rows):  # noqa: F811
    checkpoint = trained("", out="first", model=f"{model_folder()} --rope_scaling linear --max_model_len 1024")
    checkpoint = trained(f"--adapters {checkpoint}")
    expected = PeftModel.from_pretrained(
        plain.load(scaled(model_folder(), {"rope_type": "linear", "factor": 4.0})), checkpoint
    )
    assert not torch.allclose(plain.logits(expected), plain.logits(plain.load(model_folder(), checkpoint)), atol=0.01)
    assert main(f"merge-lora --adapters {checkpoint} --output_dir merged".split()) == 0
    torch.testing.assert_close(plain.logits(plain.load("merged")), plain.logits(expected), atol=1e-4, rtol=0)
    assert main(f"infer --adapters {checkpoint} --val_dataset {rows}#2 --max_new_tokens 6 --result_path r".split()) == 0
    for row in tiny.read_jsonl(Path("r")):
        assert row["response"] == plain.greedy(expected, "scaled", plain.inputs("scaled", row["messages"][:1]), 6)
    short = source(model_folder(), f"--adapters {checkpoint} --max_model_len 300")
    assert (rope_parameters(short.config)["factor"], short.context_size) == (4, 300)
    again = source("merged", "--rope_scaling linear --max_model_len 1024").config  # it is not scaled twice
    assert (rope_parameters(again)["factor"], again.max_position_embeddings) == (4, 1024)


def source(model, flags):
    return open_config(parse(shlex.split(f"sft --model {model} --dataset d {flags}")))


def test_the_factor_and_the_length_follow_from_each_other(model_folder, vision_folder):
    own = hf.AutoConfig.from_pretrained(model_folder()).rope_parameters
    by_factor = source(model_folder(), f"--rope_scaling '{json.dumps({'type': 'yarn', 'factor': 4})}'")
    assert (by_factor.config.rope_parameters, by_factor.context_size) == (own | YARN, 1024)
    assert source(model_folder(), FLAGS).context_size == 1000
    shorter = source(model_folder(), "--max_model_len 99")
    assert (shorter.context_size, shorter.config.max_position_embeddings, shorter.config.rope_parameters) == (
        99,
        256,
        own,
    )
    assert (
        source(scaled(model_folder()), "--rope_scaling yarn --max_model_len 2048").config.rope_parameters["factor"] == 8
    )
    assert source("scaled", "--rope_scaling yarn --max_model_len 300").config.rope_parameters["factor"] == 4
    assert source(model_folder(), "--rope_scaling default --max_model_len 999").config.rope_parameters == own
    assert "mrope_section" in rope_parameters(
        source(vision_folder(), "--rope_scaling yarn --max_model_len 99999").config
    )


@pytest.mark.parametrize(
    ("family", "flags", "words"),
    [
        ("llama", "--rope_scaling yarn", "Add --max_model_len"),
        ("llama", "--rope_scaling dynamic --max_model_len 999", "Use yarn"),
        ("llama", "--rope_scaling yran --max_model_len 999", "Did you mean yarn?"),
        ("llama", "--max_model_len 999", "Add --rope_scaling yarn"),
        ("llama", """--rope_scaling '{"type": "yarn", "factor": 2}' --max_model_len 999""", "over the 512 tokens"),
        ("llama", """--rope_scaling '{"type": "yarn", "factor": "2"}'""", "must be a number"),
        ("llama", "--rope_scaling llama3 --max_model_len 999", "needs all its settings"),
        ("gpt2", FLAGS, "no rotary embedding"),
    ],
)
def test_mistakes(family, flags, words, model_folder, rows, capsys):  # noqa: F811
    assert main(argv("sft", model_folder(family), rows, flags)) == 2 and words in capsys.readouterr().err
