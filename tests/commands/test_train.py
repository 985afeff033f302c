"""Whole runs, through the command line."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from swiftrl.cli import main
from tests import tiny
from tests.running import PLUGIN, assert_close, build, logged, weights


@pytest.mark.slow
def test_a_grpo_run_as_its_own_process(words, tmp_path):
    flags = "--max_steps 3 --save_steps 2 --split_dataset_ratio 0.25 --eval_on_start --log_completions"
    flags += " --reward_funcs checksum format --reward_weights 2 1 --report_to tensorboard --reward_timeout 1800"
    done = subprocess.run([sys.executable, "-m", "swiftrl", *words("grpo", flags)], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Held-out reward: " in done.stdout

    (folder,) = (tmp_path / "out").iterdir()
    assert folder.name.startswith("v0-")
    assert {path.name for path in folder.iterdir()} == {
        "args.json", "logging.jsonl", "completions.jsonl", "val_dataset.jsonl", "runs", "checkpoint-2", "checkpoint-3",
        "last-checkpoint", "plan.json", "finished",
    }  # fmt: skip
    args = json.loads((folder / "args.json").read_text())
    assert (args["format_version"], args["rlhf_type"], args["torch_dtype"], args["max_length"]) == (
        1,
        "grpo",
        "float32",
        256,
    )
    assert json.loads((folder / "last-checkpoint" / "args.json").read_text()) == args

    before, first, *_, runtime, closing = tiny.read_jsonl(folder / "logging.jsonl")
    names = """loss grad_norm learning_rate epoch reward reward_std frac_reward_zero_std kl rewards/checksum/mean
        rewards/Format/std completions/mean_length completions/min_length completions/max_length
        completions/clipped_ratio clip_ratio/low_mean clip_ratio/high_max elapsed_time remaining_time memory(GiB)
        train_speed(s/it) time/generate time/reward time/reference time/train time/optimizer"""
    assert set(names.split()) <= set(first)
    assert (before["global_step/max_steps"], first["global_step/max_steps"]) == ("0/3", "1/3")
    assert runtime["train_runtime"] > 0
    assert closing["last_model_checkpoint"] == str(folder / "checkpoint-3")
    assert closing["best_metric"] == max(logged(folder, "eval_reward")[1:])  # step 0 has no checkpoint

    held_out, step_one, *_ = tiny.read_jsonl(folder / "completions.jsonl")
    assert {len(values) for values in held_out.values()} == {12}
    assert before["eval_reward"] == pytest.approx(sum(held_out["reward"]) / 12)
    assert step_one["step"] == ["1"] * 8
    rewards = 2 * torch.tensor(step_one["checksum"]).view(2, 4)
    assert first["reward"] == pytest.approx(rewards.mean().item())
    assert first["reward_std"] == pytest.approx(rewards.std(dim=1).mean().item())
    advantages = (rewards - rewards.mean(dim=1, keepdim=True)) / (rewards.std(dim=1, keepdim=True) + 1e-4)
    assert_close(step_one["advantages"], advantages.flatten())
    assert all(f"user\n{row} " in prompt for prompt, row in zip(step_one["prompt"], step_one["solution"], strict=True))
    ended = ["t" in text or "e" in text for text in step_one["completion"]]
    assert first["completions/clipped_ratio"] <= 1 - sum(ended) / 8


def test_grpo_raises_held_out_reward(run):
    flags = "--reward_funcs digits --tuner_type full --learning_rate 0.01 --max_steps 40 --beta 0 --stop_words never"
    before, after = logged(run("grpo", f"{flags} --split_dataset_ratio 0.34 --eval_on_start"), "eval_reward")
    assert before < 0.15
    assert after > 0.5


@pytest.mark.parametrize("tuner", ["lora", "full"])
@pytest.mark.parametrize("method", ["sft", "pt"])
def test_the_checkpoint_has_the_logged_loss_in_plain_transformers(method, tuner, run, model_folder, tmp_path):
    tiny.write_jsonl(tmp_path / "one.jsonl", [{"messages": tiny.chat("why", "the cat sat")}])
    folder = run(
        method,
        f"--tuner_type {tuner} --dataset one.jsonl --val_dataset one.jsonl --learning_rate 0.003 --eval_on_start",
    )
    checkpoint = folder / "checkpoint-3"
    model = AutoModelForCausalLM.from_pretrained(checkpoint if tuner == "full" else model_folder())
    model = model if tuner == "full" else PeftModel.from_pretrained(model, checkpoint)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    prompt = "" if method == "pt" else "<|im_start|>user\nwhy<|im_end|>\n<|im_start|>assistant\n"
    ids = tokenizer(f"{prompt or 'why'}the cat sat<|im_end|>", return_tensors="pt").input_ids
    labels = ids.masked_fill(torch.arange(ids.size(1)) < len(tokenizer(prompt).input_ids), -100)
    before, after = logged(folder, "eval_loss")
    assert after == pytest.approx(model(input_ids=ids, labels=labels).loss.item(), rel=1e-4)
    assert after < before - 0.1
    assert len(logged(folder, "token_acc")) == 3
    assert model.config.use_cache


def test_adapters_continue_and_are_their_own_reference(run, words):
    first = run("sft", "--max_steps 4 --learning_rate 0.01 --lora_rank 4 --val_dataset rows.jsonl")
    adapter = first / "checkpoint-4"
    second = run("sft", f"--adapters {adapter} --max_steps 1 --val_dataset rows.jsonl --eval_on_start")
    assert second.name.startswith("v1-")
    assert logged(second, "eval_loss")[0] == pytest.approx(logged(first, "eval_loss")[-1], rel=1e-5)
    assert json.loads((second / "args.json").read_text())["lora_rank"] == 4

    dpo, grpo = (run(method, f"--adapters {adapter} --max_steps 2 --learning_rate 0.01") for method in ("dpo", "grpo"))
    assert logged(dpo, "loss")[0] == pytest.approx(0.693147, abs=1e-5)
    assert logged(grpo, "kl")[0] < 1e-9 < 1e-4 < logged(grpo, "kl")[1]
    assert weights(grpo / "checkpoint-2").keys() == weights(adapter).keys()
    assert (
        main(["sft", "--adapters", str(grpo / "last-checkpoint"), "--dataset", "rows.jsonl", "--max_steps", "1"]) == 0
    )


@pytest.mark.parametrize(("method", "tuner"), [("sft", "lora"), ("dpo", "full"), ("grpo", "lora")])
def test_a_resumed_run_ends_where_the_whole_run_does(method, tuner, run):
    flags = f"--tuner_type {tuner} --max_steps 4 --save_steps 1 --learning_rate 0.01 --adam_epsilon 0.01"
    whole = run(method, flags)
    resumed = run(method, f"{flags} --resume_from_checkpoint {whole / 'checkpoint-1'}")
    assert_close(logged(resumed, "grad_norm"), logged(whole, "grad_norm")[1:])
    for name, expected in weights(whole / "checkpoint-4").items():
        assert_close(weights(resumed / "checkpoint-4")[name], expected, name)


@pytest.mark.parametrize("tuner", ["lora", "full"])
@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
def test_bfloat16_keeps_the_fast_path(method, tuner, run, capsys):
    folder = run(method, f"--torch_dtype bfloat16 --tuner_type {tuner} --max_steps 1")
    assert "Falling back" not in capsys.readouterr().err
    assert 0 < logged(folder, "grad_norm")[0] < 1000


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("tuner", ["lora", "full"])
@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
def test_a_gpu_trains_on_the_fast_path(method, tuner, dtype, run, capsys):
    folder = run(method, f"--use_cpu false --torch_dtype {dtype} --tuner_type {tuner} --max_steps 12")
    printed = capsys.readouterr()
    assert "Falling back" not in printed.err
    assert torch.cuda.get_device_name() in printed.out
    assert any(logged(folder, "grad_norm"))


def test_dropout_is_off_in_rlhf_unless_asked_for(words, model_folder):
    def rates(method, flags=""):
        model = build(words(method, f"--model {model_folder('gpt2')} {flags}")).model
        return {module.p for module in model.modules() if isinstance(module, torch.nn.Dropout)}

    assert rates("sft") == {0.1, 0.05}
    assert rates("dpo") == rates("grpo") == {0}
    assert rates("dpo", "--lora_dropout 0.3") == {0, 0.3}


def test_flags_reach_the_optimizer_the_adapters_and_the_sampler(words):
    trainer = build(
        words("grpo", "--adam_beta1 0.8 --weight_decay 0.2 --warmup_ratio 0.25 --lora_rank 2 --lora_alpha 6 "
              "--target_modules q_proj --top_k 5 --top_p 0.9 --min_p 0.1 --repetition_penalty 1.1 --temperature 0.5 "
              "--sampler_merge_weights false")
    )  # fmt: skip
    trainer.create_optimizer()
    group = trainer.optimizer.param_groups[0]
    assert (group["betas"], group["weight_decay"], trainer.args.get_warmup_steps(40)) == ((0.8, 0.95), 0.2, 10)
    assert [tuple(parameter.shape) for parameter in group["params"]] == [(2, 32), (32, 2)] * 2
    assert trainer.model.peft_config["default"].lora_alpha == 6
    assert list(vars(trainer.method.generation.sampling).values()) == [0.5, 5, 0.9, 0.1, 1.1, (1,), ("e", "t"), ()]
    assert not trainer.method.generation.engine.merge


def test_a_long_prompt_is_cut_and_its_completions_stay_inside_the_context(run, model_folder, tmp_path, capsys):
    tiny.write_jsonl(tmp_path / "long.jsonl", [{"messages": tiny.chat("the cat " * 300)}] * 2)
    folder = run("grpo", f"--model {model_folder('gpt2')} --dataset long.jsonl --max_steps 1 --max_length 253")
    assert "2 truncated to 246 tokens" in capsys.readouterr().out
    assert logged(folder, "completions/max_length") == [10]


def test_a_borrowed_template_is_saved_and_skipped_rows_are_listed(run, tmp_path, model_folder, capsys):
    base = shutil.copytree(model_folder(), tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    (tmp_path / "t.jinja").write_text(template := "{# mine #}" + tiny.CHATML)
    with (tmp_path / "rows.jsonl").open("a") as rows:
        rows.write("\n{broken\n" + json.dumps({"messages": tiny.chat("a " * 300, "b")}) + "\n")
    folder = run("sft", f"--model {base} --chat_template t.jinja --max_steps 3 --save_steps 1 --save_total_limit 1")
    assert [path.name for path in folder.glob("checkpoint-*")] == ["checkpoint-3"]
    assert AutoTokenizer.from_pretrained(folder / "checkpoint-3").chat_template == template
    skipped = tiny.read_jsonl(folder / "skipped_rows.jsonl")
    assert [(Path(row["file"]).name, row["line"]) for row in skipped] == [("rows.jsonl", 14), ("rows.jsonl", 15)]
    assert "2 skipped" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("method", "flags", "message"),
    [
        ("sft", "--dataset row.jsonl", "Did you mean rows.jsonl?"),
        ("sft", "--adapters absent", "no adapter_config.json"),
        ("sft", "--deepspeed absent.json", "absent.json does not exist"),
        ("sft", "--resume_from_checkpoint . --resume_only_model true", "has no trainer_state.json"),
        ("sft", "--optim adamm", "adamm"),
        ("sft", "--lr_scheduler_type cosine_with_min_lr", "min_lr"),
        ("sft", "--tuner_type full --freeze_parameters absent", "matches no weight"),
        ("sft", "--agent_template hermes", "no tool syntax"),
        ("sft", "--dataset images.jsonl", "images.jsonl:1 has images"),
        ("grpo", "--loss_type real --top_entropy_quantile 0.5", "one loss a group"),
        ("sft", "--dataset long.jsonl", "context (first at long.jsonl:1)\nFix the rows; for long ones, cut"),
        ("grpo", "--async_generate true", "needs an engine with GPUs of its own"),
        ("grpo", "--reward_model weightless", "no reward head"),
        ("sft", "--model ./absent", "does not exist"),
        ("sft", "--model absent/model", "cannot be opened"),
        ("sft", "--model untemplated", "--chat_template"),
        ("sft", "--chat_template absent.jinja", "cannot be opened"),
        ("sft", "--target_modules q_proj v_prj", "Did you mean v_proj?"),
        ("sft", "--target_modules lm_head", "names no layer"),
        ("sft", "--max_length 5", "raise --max_length"),
        ("sft", "--torch_dtype float16", "needs a GPU"),
        ("sft", "--output_dir rows.jsonl", "cannot be written to"),
        ("dpo", "--dataset prompts.jsonl", "no assistant message"),
        ("grpo", "--reward_funcs acuracy", "Did you mean accuracy?"),
        ("grpo", "--external_plugins absent.py", "is not a file"),
        ("grpo", "--dataset prompts.jsonl --reward_funcs accuracy", "needs the column `solution`"),
        ("grpo", "--val_dataset prompts.jsonl --reward_funcs accuracy", "the validation data has"),
        ("grpo", "--dataset prompts.jsonl", "a rollout takes 2 prompts"),
        ("grpo", "--num_generations 3", "--num_generations 2 or 4 or 8"),
        ("grpo", "--reward_funcs soft_overlong", "--soft_cache_length"),
    ],
)
def test_mistakes_exit_2_before_weights_load(method, flags, message, words, model_folder, tmp_path, capsys):
    """These models have no weights to load."""
    shutil.copytree(model_folder(), "weightless", ignore=shutil.ignore_patterns("*.safetensors"))
    shutil.copytree("weightless", "untemplated", ignore=shutil.ignore_patterns("*.jinja"))
    tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"messages": tiny.chat("why")}])
    tiny.write_jsonl(tmp_path / "long.jsonl", [{"messages": tiny.chat("a cat " * 300, "b")}])
    tiny.write_jsonl(tmp_path / "images.jsonl", [{"messages": tiny.chat("<image>", "a"), "images": ["a.png"]}])
    capsys.readouterr()
    assert main(words(method, f"--model weightless {flags}")) == 2
    error = capsys.readouterr().err
    assert message in error
    assert len(error.splitlines()) <= 4
    assert not (tmp_path / "out").exists()


def test_a_folder_with_checkpoints_is_not_overwritten(words, capsys):
    line = words("sft", f"--add_version false --max_steps 1 --external_plugins {PLUGIN}")
    assert main(line) == 0
    saved = Path("out/checkpoint-1/adapter_model.safetensors").read_bytes()
    assert main([*line, "--seed", "1"]) == 2
    assert "could overwrite" in capsys.readouterr().err
    assert Path("out/checkpoint-1/adapter_model.safetensors").read_bytes() == saved
