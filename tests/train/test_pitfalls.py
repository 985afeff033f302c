"""Faults that tools of this kind are known for, where no other test would show them."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from swiftrl.errors import UserError
from swiftrl.planning.meta_trace import TensorBytes
from swiftrl.rollout.vllm.weight_version import WeightVersion
from swiftrl.train.trainer import StepMixin
from tests import tiny, tiny_vision
from tests.running import argv, assert_close, build, logged, record

STEP = "--per_device_train_batch_size 8 --gradient_accumulation_steps 1 --max_steps 1"


@pytest.fixture
def trainer(model_folder, tmp_path):
    tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(8))
    return lambda method, flags="": build(argv(method, model_folder(), "rows.jsonl", f"{STEP} {flags}"))


def altering(trainer, change):
    generate = trainer.method.generation.engine.generate
    trainer.method.generation.engine.generate = lambda *asked: list(map(change, generate(*asked)))
    return trainer


def test_an_empty_adapter_is_not_published(trainer, monkeypatch):
    def save_model(self, folder, _internal_call):
        save(self, folder, _internal_call)
        file = Path(folder, "adapter_model.safetensors")
        save_file({name: torch.empty(0) for name in load_file(file)}, file)

    save = StepMixin.save_model
    monkeypatch.setattr(StepMixin, "save_model", save_model)
    with pytest.raises(UserError, match="was saved with no values"):
        trainer("sft", "--save_strategy steps").train()
    assert not list(Path("out").glob("*/checkpoint-*"))


@pytest.mark.parametrize("place", [0, 2])
def test_a_placeholder_that_slips_through_ends_its_completion(place, tmp_path):
    tiny_vision.save("qwen2_5_vl", tmp_path / "model")
    rows = tiny_vision.write_rows(tmp_path / "data", tiny_vision.ROWS[:4])
    run = build(argv("grpo", "model", rows, f"{STEP} --stop_words never"))
    slipped = run.runner.source.config.image_token_id
    altering(
        run,
        lambda completion: replace(
            completion, token_ids=[*completion.token_ids[:place], slipped, 9], log_probs=[-1.0] * 9
        ),
    )
    (log,) = record(run).logs
    assert (log["completions/max_length"], log["completions/clipped_ratio"]) == (place or 1, 1)


def test_a_group_that_is_scored_early_is_cut_at_a_placeholder_first(trainer):
    Path("mine.py").write_text("def mine(completion_ids): return [len(ids) for ids in completion_ids]")
    run = trainer("grpo", "--reward_funcs mine.py:mine --reward_num_workers 1 --reward_timeout 60")
    generation = run.method.generation
    generate, sampling = generation.engine.generate, generation.sampling
    generation.engine.generate = lambda requests, _, *callbacks: generate(requests, sampling, *callbacks)
    run.method.collector.generation = replace(generation, sampling=replace(sampling, banned_ids=tuple(range(20, 60))))
    (log,) = record(run).logs
    run.close()
    assert log["completions/clipped_ratio"] > 0.5 and log["reward"] == log["completions/mean_length"]


def test_a_loaded_adapter_on_the_head_is_refused(trainer):
    get_peft_model(tiny.model("qwen2"), LoraConfig(target_modules=["lm_head"])).save_pretrained(
        "adapter", save_embedding_layers=False
    )
    with pytest.raises(UserError, match="adapts the LM head"):
        trainer("sft", "--adapters adapter")


def test_weights_that_the_engine_did_not_get_are_refused():
    weight_version = WeightVersion(lambda: 0)
    with pytest.raises(UserError, match=r"such as visual\.merger"):
        weight_version.received(["visual.merger"])
    assert not weight_version.current


@pytest.mark.parametrize(("method", "flags"), [("grpo", ""), ("grpo", "--loss_type dapo"), ("ppo", "")])
def test_an_empty_mask_gives_zero(method, flags, trainer):
    run = altering(
        trainer(method, f"--overlong_filter true {flags}"), lambda completion: replace(completion, truncated=True)
    )
    steps = record(run)
    assert steps.losses == [0] and not any(gradient.any() for gradient in steps.gradients[0].values())


def test_equal_and_missing_rewards_have_no_advantage(trainer):
    Path("mine.py").write_text("def mine(completions): return [0.1] * 4 + [None, 1, 2, 6]")
    run = trainer("grpo", "--reward_funcs mine.py:mine --log_completions true")
    run.train()
    (advantages,) = (row["advantages"] for row in tiny.read_jsonl(run.folder.path / "completions.jsonl"))
    assert advantages[:5] == [0] * 5 and logged(run.folder.path, "frac_reward_missing") == [1 / 8]
    assert_close(advantages[5:], torch.tensor([-2, -1, 3]) / (7**0.5 + 1e-4))


def test_seeds_differ_by_step_and_by_group(trainer):
    run = trainer("grpo")
    prompts = list(enumerate([{"prompt": [5, 6]}] * 8))
    seeds = [request.seed for step in (0, 1, 0) for request in run.method.generation.requests(prompts, 4, step)]
    assert len(set(seeds)) == 4 and seeds[:2] == seeds[4:]


@pytest.mark.parametrize(("method", "flags"), [("dpo", ""), ("grpo", ""), ("dpo", "--padding_free false")])
def test_no_pass_holds_every_tokens_logits(method, flags):
    """Past the head's chunk of 32,768 words, nothing of a pass may be as wide as the vocabulary."""
    words, widest = 40_000, []

    class Widths(TensorBytes):
        def count(self, tensor):
            if tensor.ndim > 1 and tensor.size(-1) == words:
                widest.append(tensor.numel() // words)

    model = tiny.model("llama")
    model.resize_token_embeddings(words, mean_resizing=False)
    model.save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    rows = tiny.write_jsonl(Path("rows.jsonl"), tiny.rows(8))
    run = build(argv(method, "model", rows, f"{STEP} --val_dataset {rows}#2 --sampler_merge_weights false {flags}"))
    with Widths():
        run.train()
    assert (
        logged(run.folder.path, "eval_loss") and max(widest, default=0) <= 8
    )  # the sampler's last token, for each row
