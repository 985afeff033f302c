"""With default flags, a command does the right thing or says why it cannot."""

import json
import math
import shlex
import shutil
from pathlib import Path

import pytest
from tokenizers import processors
from transformers import AutoTokenizer

from swiftrl.cli import main
from swiftrl.commands.encoding import open_trained
from swiftrl.data.chat import ChatTemplate
from swiftrl.data.encode import Encoder
from swiftrl.data.formats import to_row
from swiftrl.errors import UserError
from swiftrl.export.served import _with_defaults
from swiftrl.options.parser import parse
from tests import running, tiny
from tests.data.test_masks import TEMPLATES

SAVING = "--save_strategy steps --save_steps 2 --add_version false --max_steps 4 --gradient_accumulation_steps 4"


@pytest.fixture(autouse=True)
def rows():
    tiny.write_jsonl(Path("rows.jsonl"), tiny.rows(8))


def trained(method, model, flags=""):
    run = running.assembled(running.argv(method, model, "rows.jsonl", f"{SAVING} {flags}"))
    run.train()
    return run.trainer


def with_template(folder, name):
    shutil.copytree(folder, "model")
    shutil.copy(TEMPLATES / f"{name}.jinja", "model/chat_template.jinja")
    return "model"


def resumed_settings(flags):
    trainer = running.build(running.argv("sft", flags[0], "rows.jsonl", f"{SAVING} {flags[1]}"))
    trainer.train(resume_from_checkpoint=trainer.options.resume_from_checkpoint)
    groups = trainer.lr_scheduler.optimizer.param_groups
    rates = [row["learning_rate"] for row in trainer.state.log_history if "loss" in row]
    return rates[2:], {tuple(group["betas"]) for group in groups}, max(group["weight_decay"] for group in groups)


def test_a_resumed_run_takes_the_new_rate_at_its_place_in_the_schedule(model_folder, tmp_path):
    cases = []
    for folder, backend in (("a", ""), ("b", "--deepspeed zero2"), ("c", "--deepspeed zero3")):
        common = f"--lr_scheduler_type cosine {backend}"
        changed = (
            f"--learning_rate 1e-5 --adam_beta2 0.9 --weight_decay 0.3 --resume_from_checkpoint {folder}/checkpoint-2"
        )
        cases += [
            (model_folder(), f"{common} --output_dir {folder}"),
            (model_folder(), f"{common} {changed} --output_dir {folder}-resumed"),
        ]
    (results, _), _ = running.on_ranks(resumed_settings, cases, tmp_path)
    for rates, betas, decay in results[1::2]:
        assert rates == pytest.approx([1e-5 * (1 + math.cos(math.pi * step / 4)) / 2 for step in (2, 3)])
        assert (betas, decay) == ({(0.9, 0.9)}, 0.3)


def test_a_generation_config_that_transformers_would_refuse_is_saved_as_it_is(model_folder):
    shutil.copytree(model_folder(), "model")
    Path("model/generation_config.json").write_text('{"eos_token_id": 1, "temperature": 0.9, "top_p": 0.6}')
    trained("sft", "model", "--tuner_type full --max_steps 2")
    saved = json.loads(Path("out/checkpoint-2/generation_config.json").read_text())
    assert (saved["temperature"], saved["top_p"], saved.get("do_sample")) == (0.9, 0.6, None)


@pytest.mark.parametrize(("tuner", "flag"), [("lora", "--adapters"), ("full", "--model")])
def test_the_next_stage_inherits_the_system_prompt(model_folder, tuner, flag):
    trained("sft", model_folder(), f"--system 'the cat' --tuner_type {tuner} --max_steps 2")
    for given, expected in (("", "<|im_start|>system\nthe cat"), ("--system ''", "<|im_start|>user")):
        words = running.argv("dpo", model_folder(), "rows.jsonl", given)
        trainer = running.build([*words, flag, "out/checkpoint-2"])
        assert trainer.processing_class.decode(trainer.train_dataset[0]["input_ids"]).startswith(expected)


def served_prompt(flags, messages):
    options = parse(shlex.split(f"deploy --infer_backend transformers {flags}"))
    options, source = open_trained(options)
    template = _with_defaults(options, source)
    return source.tokenizer.apply_chat_template(
        messages, chat_template=template, tokenize=False, add_generation_prompt=True
    )


def test_a_server_writes_no_system_turn_for_a_model_that_was_trained_without(model_folder):
    trained("sft", with_template(model_folder(), "qwen2_5"), "--system '' --max_steps 2")
    asked = tiny.chat("Q")
    assert (
        served_prompt("--adapters out/checkpoint-2", asked) == "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    )
    assert "system\nS" in served_prompt("--adapters out/checkpoint-2", [{"role": "system", "content": "S"}, *asked])


@pytest.mark.parametrize(("response", "ending"), [("no", "</think>\n\n"), ("<think>why</think>no", "assistant\n")])
def test_a_checkpoint_thinks_in_use_if_it_was_trained_to(model_folder, response, ending):
    tiny.write_jsonl(Path("rows.jsonl"), [{"query": f"{index}", "response": response} for index in range(4)])
    trained("sft", with_template(model_folder(), "qwen3"), "--max_steps 2")
    assert served_prompt("--adapters out/checkpoint-2", tiny.chat("Q")).endswith(ending)
    assert main(shlex.split("export --adapters out/checkpoint-2 --merge_lora true --output_dir merged")) == 0
    assert served_prompt("--model merged", tiny.chat("Q")).endswith(ending)
    trainer = running.build(running.argv("grpo", "model", "rows.jsonl", "--adapters out/checkpoint-2"))
    assert trainer.processing_class.decode(trainer.train_dataset[0]["prompt"]).endswith(ending)


def as_first_format(folder, **values):
    """Its args.json as swiftrl 0.1 wrote it."""
    for path in Path(folder).rglob("args.json"):
        record = json.loads(path.read_text()) | values
        for name in ("preserve_thinking", "add_non_thinking_prefix", "trained_on_reasoning"):
            del record[name]
        path.write_text(json.dumps(record))


def test_a_run_of_the_first_format_resumes_with_its_template_settings_and_its_adapters(model_folder):
    chats = [{"messages": tiny.chat(f"{index}", "<think>a</think>b", "c", "d")} for index in range(8)]
    tiny.write_jsonl(Path("rows.jsonl"), chats)
    model = with_template(model_folder("moe"), "qwen3")
    old = "--enable_thinking true --preserve_thinking false --add_non_thinking_prefix false"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("swiftrl.model.tuner._resumes_on_experts", lambda options: True)
        trained("sft", model, old)
    expected = running.weights(Path("out/checkpoint-4"))
    assert any("experts" in name for name in expected)
    as_first_format("out", enable_thinking=None)
    assert served_prompt("--adapters out/checkpoint-4", tiny.chat("Q")).endswith("assistant\n")
    for _ in range(2):  # the second time from a checkpoint that the resumed run wrote
        shutil.rmtree("out/checkpoint-4")
        Path("out/finished").unlink()
        trained("sft", model, "--resume_from_checkpoint auto --save_steps 1")
        got = running.weights(Path("out/checkpoint-4"))
        assert got.keys() == expected.keys() and all(got[name].equal(expected[name]) for name in got)


def test_a_prompt_leaves_room_for_its_completion(model_folder, capsys):
    tiny.write_jsonl(Path("rows.jsonl"), [{"query": f"{index} " + "cat dog " * 200} for index in range(4)])
    for length, longest in ((64, 192), (512, 128)):
        trainer = running.build(running.argv("grpo", model_folder(), "rows.jsonl", f"--max_completion_length {length}"))
        assert {len(row["prompt"]) for row in trainer.train_dataset} == {longest}
        assert f"4 truncated to {longest} tokens" in capsys.readouterr().out


def test_a_teacher_whose_end_token_the_student_lacks_stops_the_run(model_folder):
    shutil.copytree(model_folder(), "teacher")
    tokenizer = AutoTokenizer.from_pretrained("teacher")
    tokenizer.add_special_tokens({"eos_token": "<|done|>"})
    tokenizer.chat_template = tiny.CHATML.replace("<|im_end|>", "<|done|>")
    tokenizer.save_pretrained("teacher")
    with pytest.raises(UserError, match=r"<\|done\|>.*<\|im_end\|>"):
        running.build(running.argv("gkd", model_folder(), "rows.jsonl", "--teacher_model teacher"))


def test_a_plan_says_that_it_is_for_the_models_context(model_folder, capsys):
    words = shlex.split(f"plan sft --model {model_folder()} --max_length 131072 --gpus 1xA100-80GB")
    assert main([*words, "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["longest_row_tokens"] == 256 and "131072 is beyond" in plan["notes"][0]
    assert main(words) == 0 and plan["notes"][0] in capsys.readouterr().out


def test_experts_are_not_called_4_bit(model_folder, capsys):
    running.build(running.argv("sft", model_folder("moe"), "rows.jsonl", "--quant_bits 4"))
    printed = capsys.readouterr()
    assert "on float32 experts" in printed.out and "4-bit weights" not in printed.out
    assert "cannot be quantised" in printed.err


def test_text_that_spells_bos_gets_no_second_one():
    tokenizer = tiny.tokenizer(special=("<s>", "<|im_end|>"), bos_token="<s>")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    encoder = Encoder(tokenizer, None, "all", 99, "delete")
    for text in ("<s>the cat", "the cat"):
        assert encoder.encode(to_row("", 0, {"text": text}), "sft")[0]["input_ids"].count(0) == 1


@pytest.mark.parametrize(
    ("blocks", "column", "expected"),
    [(["a", "b"], ["a", "b"], ["a", "b"]), (["a", None], ["a", "b"], ["a", "b"]), (["a", "a"], "a", ["a", "a"])],
)
def test_images_that_are_named_twice_count_once(blocks, column, expected):
    messages = tiny.chat([{"type": "image", "image": name} for name in blocks], "yes")
    assert to_row("", 0, {"messages": messages, "images": column}).fields["images"] == expected


@pytest.mark.parametrize("loss_scale", ["last_round", "all"])
def test_a_proportional_cut_keeps_the_response_that_is_learnt(loss_scale):
    tokenizer = tiny.tokenizer()
    encoder = Encoder(tokenizer, ChatTemplate(tokenizer, [1]), loss_scale, 64, "proportional")
    history = ["why the cat sat on a mat", "the dog ran under a tree"] * 4 if loss_scale == "last_round" else []
    question = "one two three" if history else "red " * 99
    (example,) = encoder.encode(to_row("", 0, {"messages": tiny.chat(*history, question, "blue")}), "sft")
    text = tokenizer.decode(example["input_ids"])
    assert text.endswith(
        f"{question}<|im_end|>\n<|im_start|>assistant\nblue<|im_end|>" if history else "blue<|im_end|>"
    )
