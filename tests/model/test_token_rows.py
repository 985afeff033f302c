"""Under LoRA, new and untrained tokens can be learnt."""

import shlex
from pathlib import Path

import pytest
import torch
import transformers as hf
from peft import PeftModel

from swiftrl.cli import main
from swiftrl.model.load import causal_lm
from swiftrl.rollout.weights import Weights
from tests import running, tiny

ANSWERS = {"the cat sat": "yes", "the dog ran": "no", "a red mat": "one", "a blue tree": "two"}
LEARN = (
    "--max_steps 120 --learning_rate 5e-3 --adam_epsilon 1e-8 --max_grad_norm 1 --per_device_train_batch_size 4 "
    "--gradient_accumulation_steps 1 --logging_steps 200 --save_strategy steps --save_steps 60 --add_version false"
)


def save_model(family, tokenizer, untrained=()):
    model = tiny.model(family, wide=True)
    model.config.pad_token_id = model.generation_config.pad_token_id = None
    model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[1].normal_(std=0.08)  # the tiny models' padding row is zero
        layer.weight.data[tokenizer.convert_tokens_to_ids(list(untrained))] = 1e-4
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")


def save_base_model(family):
    chat = ("<|im_start|>", "<|im_end|>")
    save_model(family, tiny.tokenizer(special=("<|endoftext|>", *chat), eos="<|endoftext|>"), chat)


def write_rows(*leads):
    pairs = enumerate(ANSWERS.items())
    rows = [{"query": q, "response": leads[i % len(leads)] + a, "rejected_response": "why"} for i, (q, a) in pairs]
    tiny.write_jsonl(Path("rows.jsonl"), rows)


def train(flags="", method="sft"):
    run = running.assembled(running.argv(method, "model", "rows.jsonl", f"{LEARN} {flags}"))
    run.train()
    return run.trainer


def accuracy(flags):
    path = Path(f"result{len(list(Path().glob('result*')))}.jsonl")
    assert main(shlex.split(f"infer {flags} --val_dataset rows.jsonl --max_new_tokens 12 --result_path {path}")) == 0
    return sum(row["response"] == row["labels"] for row in tiny.read_jsonl(path)) / len(ANSWERS)


@pytest.mark.parametrize("family", ["qwen2", "llama"])  # the latter's head is tied
@pytest.mark.slow
def test_a_base_model_learns_to_stop_on_every_route(family, capsys):
    save_base_model(family)
    write_rows("")
    trainer = train()
    assert "train too: <|im_start|> <|im_end|>" in capsys.readouterr().out
    assert accuracy("--adapters out/checkpoint-120") == 1
    assert main(shlex.split("export --adapters out/checkpoint-120 --merge_lora true --output_dir merged")) == 0
    exported = hf.AutoModelForCausalLM.from_pretrained("merged")
    assert exported.config.tie_word_embeddings == (family == "llama")
    plain = PeftModel.from_pretrained(hf.AutoModelForCausalLM.from_pretrained("model"), "out/checkpoint-120")
    ids = torch.tensor([[1, 40, 2, 50]])
    running.assert_close(exported(ids).logits, plain(ids).logits)
    for bucket in Weights(causal_lm(trainer.model), None, False).buckets(whole=False):
        assert all(weight.equal(exported.state_dict()[name]) for name, weight in bucket.items())

    train("--output_dir resumed --resume_from_checkpoint out/checkpoint-60")
    first, second = (running.weights(Path(folder, "checkpoint-120")) for folder in ("out", "resumed"))
    assert all(first[name].equal(second[name]) for name in first)

    # The reference of the next stage has the trained rows too, and its sampler stops.
    following = "--adapters out/checkpoint-120 --max_steps 1 --logging_steps 1"
    assert train(f"{following} --output_dir dpo", "dpo").state.log_history[0]["rewards/chosen"] == 0
    logs = train(f"{following} --output_dir grpo --stop_words zzz", "grpo").state.log_history[0]
    assert logs["kl"] == 0 and logs["sampler/log_prob_gap"] < 1e-4 and logs["completions/clipped_ratio"] < 0.5


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen2", ""),
        ("qwen2", "--modules_to_save embed_tokens"),
        ("llama", "--modules_to_save lm_head"),
        ("llama", "--adapters first/checkpoint-1"),
    ],
)
@pytest.mark.slow
def test_new_tokens_are_learnt(family, flags):
    save_model(family, tiny.tokenizer())
    write_rows("<glad>", "<glum>")
    if "--adapters" in flags:
        train("--max_steps 1 --output_dir first --new_special_tokens '<glad>'")
    train(f"--new_special_tokens '<glad>' '<glum>' {flags}")
    assert accuracy("--adapters out/checkpoint-120") == 1


def test_only_untrained_rows_of_an_instruct_model_train():
    save_model("qwen2", tiny.tokenizer(special=("<|im_start|>", "<|im_end|>", "<a>", "<b>", "<c>")), ["<b>", "<c>"])
    write_rows("<a>", "<b>")
    rows = train("--max_steps 1").model.peft_config["default"].trainable_token_indices
    assert rows == {"model.embed_tokens": [3], "lm_head": [3]}


@pytest.mark.parametrize("template", ["donor", "donor/chat_template.jinja"])
@pytest.mark.slow
def test_a_borrowed_template_brings_its_tokens(template):
    save_model("qwen2", tiny.tokenizer(None, ("</s>", "<s>"), "</s>"))
    tiny.tokenizer().save_pretrained("donor")
    write_rows("")
    trainer = train(f"--chat_template {template}")
    labels = [label for label in trainer.train_dataset[0]["labels"] if label != -100]
    assert trainer.processing_class.convert_ids_to_tokens(labels)[-1] == "<|im_end|>"
    assert accuracy("--adapters out/checkpoint-120") == 1


def first_step(words):
    trainer = running.build(words)
    trainer.train()
    trained = [name for name, weight in trainer.model.named_parameters() if weight.requires_grad]
    return [row["loss"] for row in trainer.state.log_history if "loss" in row], trained


def test_the_rows_train_on_two_ranks_and_under_zero(tmp_path):
    save_base_model("qwen2")
    write_rows("")
    flags = f"{LEARN} --max_steps 3 --logging_steps 1 --save_strategy no --per_device_train_batch_size 2"
    stages = ["", "--deepspeed zero2", "--deepspeed zero3"]
    cases = [running.argv("sft", "model", "rows.jsonl", f"{flags} {stage}") for stage in stages]
    ((plain, second, third), _), _ = running.on_ranks(first_step, cases, tmp_path)
    assert second[0] == pytest.approx(plain[0], rel=1e-3) and third[0][0] == pytest.approx(plain[0][0], rel=1e-3)
    for _, trained in (plain, second, third):
        assert any("lm_head" in name for name in trained) and any("embed_tokens" in name for name in trained)


@pytest.mark.parametrize("family", ["moe", "deepseek_v3", "gpt_oss", "llama4"])
def test_all_linear_leaves_experts_and_routers_alone(family):
    model = tiny.model(family)
    linear = {name for name, layer in model.named_modules() if type(layer) is torch.nn.Linear} - {"lm_head"}
    model.save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    write_rows("")
    for trained in (train("--max_steps 1").model, PeftModel.from_pretrained(model, "out/checkpoint-1")):
        assert {name for name, layer in causal_lm(trained).named_modules() if hasattr(layer, "lora_A")} == linear


def test_full_tuning_with_new_tokens_resumes():
    save_model("qwen2", tiny.tokenizer())
    write_rows("<glad>")
    flags = "--tuner_type full --new_special_tokens '<glad>' --max_steps 2 --save_steps 1"
    train(flags)
    train(f"{flags} --output_dir resumed --resume_from_checkpoint out/checkpoint-1")
    first, second = (running.weights(Path(folder, "checkpoint-2")) for folder in ("out", "resumed"))
    assert all(first[name].equal(second[name]) for name in first)
