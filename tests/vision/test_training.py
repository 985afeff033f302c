import itertools
import json
import os
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback

from swiftrl.cli import main
from swiftrl.model.load import causal_lm
from swiftrl.rollout.engine import Request, Sampling
from tests import tiny, tiny_vision
from tests.options.test_switching import VISION_SFT
from tests.running import argv, assert_same_steps, build, logged, on_ranks, record, recorded, weights
from tests.tiny_vision import ROWS
from tests.vision import plain

# Which part a weight is in, written out for each family.
PARTS = {
    "qwen3_vl": {"visual.merger": "aligner", "visual.deepstack_merger_list": "aligner", "visual.": "vit"},
    "idefics3": {"connector": "aligner", "vision_model": "vit"},
}
ONE_STEP = "--per_device_train_batch_size 6 --gradient_accumulation_steps 1 --max_steps 1"


def part(family, name):
    return next((part for piece, part in PARTS[family].items() if piece in name), "llm")


def moves(trainer):
    before = {name: parameter.detach().clone() for name, parameter in trainer.model.named_parameters()}
    trainer.train()
    return {name: (parameter - before[name]).abs().max().item() for name, parameter in trainer.model.named_parameters()}


@pytest.mark.parametrize("tuner", ["lora", "full"])
@pytest.mark.parametrize("family", PARTS)
def test_exactly_the_unfrozen_parts_change(family, tuner, vision_folder, data, capsys):
    for frozen in itertools.product([False, True], repeat=3):
        flags = dict(zip(("vit", "aligner", "llm"), frozen, strict=True))
        words = " ".join(f"--freeze_{name} {value}" for name, value in flags.items())
        line = argv("sft", vision_folder(family), data, f"{ONE_STEP} --tuner_type {tuner} --weight_decay 0 {words}")
        if all(frozen):
            assert main(line) == 2
            continue
        trainer = build(line)
        changed = {name for name, distance in moves(trainer).items() if distance}
        assert {part(family, name) for name in changed} == {name for name, value in flags.items() if not value}
        assert tuner == "full" or all("lora_" in name and "lm_head" not in name for name in changed)
        count = sum(
            p.numel() for n, p in trainer.model.named_parameters() if p.requires_grad and part(family, n) == "vit"
        )
        assert f"vision tower {f'{count:,} train' if count else 'frozen'};" in capsys.readouterr().out


def test_each_part_has_its_own_rate(vision_folder, data):
    """With a tiny epsilon, Adam's first step moves a weight by its rate."""
    flags = "--tuner_type full --freeze_vit false --freeze_aligner false --adam_epsilon 1e-12 --weight_decay 0"
    line = argv("sft", vision_folder("qwen3_vl"), data, f"{ONE_STEP} {flags} --vit_lr 0.001 --aligner_lr 0.005")
    distances = moves(build(line))
    furthest = {
        p: max(d for name, d in distances.items() if part("qwen3_vl", name) == p) for p in ("vit", "aligner", "llm")
    }
    assert furthest == pytest.approx({"vit": 0.001, "aligner": 0.005, "llm": 0.02}, rel=1e-3)


@pytest.mark.parametrize("family", PARTS)
@pytest.mark.parametrize(
    ("flags", "passes"),
    [
        ("", 1),
        ("--tuner_type full", 1),
        ("--max_tokens_per_micro_batch 40", 1),
        ("--freeze_aligner false", 1),
        ("--freeze_vit false", 3),  # generation, reference, policy
        ("--freeze_vit false --beta 0", 2),
        ("--freeze_vit false --gradient_checkpointing true --vit_gradient_checkpointing false", 3),
        ("--freeze_vit false --vit_gradient_checkpointing true", 4),
        ("--padding_free false", 17),
    ],
)
def test_the_towers_work_in_a_grpo_step(family, flags, passes, vision_folder, tmp_path):
    """Two images, eight completions to each."""
    data = tiny_vision.write_rows(tmp_path / "data", ROWS[:2])
    batch = "--num_generations 8 --per_device_train_batch_size 8 --gradient_accumulation_steps 2 --max_steps 1"
    tiles = """--processor_kwargs '{"do_image_splitting": false}'""" * (family == "idefics3")
    trainer, patches = build(argv("grpo", vision_folder(family), data, f"{batch} {tiles} {flags}")), []
    for model in filter(None, (trainer.model, trainer.runner.models.reference)):
        tower = causal_lm(model).get_encoder(modality="image")
        block = tower.blocks[0] if family == "qwen3_vl" else tower.encoder.layers[0]
        block.mlp.register_forward_pre_hook(lambda module, inputs: patches.append(inputs[0][..., 0].numel()))
    trainer.train()
    assert sum(patches) == passes * 2 * 16


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "idefics3", "gemma3"])
def test_greedy_equals_generate(family, vision_folder, data):
    trainer = build(argv("grpo", vision_folder(family), data, "--per_device_train_batch_size 4"))
    prompts = trainer.runner.load_rows(list(trainer.train_dataset))
    requests = [Request(prompt["prompt"], 2, 3 + place, 0, prompt["media"]) for place, prompt in enumerate(prompts)]
    banned = trainer.method.generation.sampling.banned_ids
    ours = trainer.method.generation.engine.generate(requests, Sampling(temperature=0, banned_ids=banned))
    processor = AutoProcessor.from_pretrained(vision_folder(family))
    model = AutoModelForImageTextToText.from_pretrained(vision_folder(family))
    for row, request, completion in zip(ROWS, requests, ours[1::2], strict=True):
        inputs = plain.encode(processor, row, row["messages"][:-1], prompt=True)
        assert inputs["input_ids"][0].tolist() == request.prompt_ids
        theirs = model.generate(
            **inputs, max_new_tokens=request.max_tokens, do_sample=False, suppress_tokens=banned, eos_token_id=None
        )
        assert completion.token_ids == theirs[0, len(request.prompt_ids) :].tolist()


def test_a_placeholder_is_never_sampled(vision_folder, data):
    trainer = build(
        argv("grpo", vision_folder(), data, "--per_device_train_batch_size 4 --sampler_merge_weights false")
    )
    lure = torch.zeros(tiny_vision.TEXT["vocab_size"]).index_fill(0, torch.tensor([2, 3]), 30)
    causal_lm(trainer.model).lm_head.register_forward_hook(lambda module, inputs, logits: logits + lure)
    for completion in trainer.method.generation.engine.generate(
        [Request([9, 10], 4, 8, 0)], trainer.method.generation.sampling
    ):
        assert not {2, 3} & {*completion.token_ids}
        assert max(completion.log_probs) < -20  # which are still over the whole vocabulary


@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
def test_an_image_that_goes_during_training_is_a_skipped_row(method, vision_folder, data, capsys):
    flags = "--per_device_train_batch_size 4 --gradient_accumulation_steps 1 --num_train_epochs 3"
    trainer = build(argv(method, vision_folder(), data, flags))

    class Remove(TrainerCallback):
        def on_epoch_end(self, *args, **kwargs):
            Path("data/long.mkv").unlink(missing_ok=True)

    trainer.add_callback(Remove())
    trainer.train()
    assert trainer.state.global_step == trainer.state.max_steps
    [skip] = tiny.read_jsonl(Path(trainer.args.output_dir, "skipped_rows.jsonl"))
    assert (skip["line"], skip["path"]) == (5, os.path.abspath("data/long.mkv"))
    assert capsys.readouterr().err.count("long.mkv") == 1


def test_media_that_all_go_stop_the_run(vision_folder, tmp_path):
    from swiftrl.errors import UserError

    trainer = build(argv("sft", vision_folder(), tiny_vision.write_rows(tmp_path / "data", ROWS[:2])))
    shutil.rmtree("data")
    with pytest.raises(UserError, match="can no longer be read"):
        trainer.train()


def test_two_ranks_of_which_one_sees_only_text(vision_folder, data, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "data" / "two.jsonl", [ROWS[0], ROWS[2], ROWS[2], ROWS[4]])
    cases = [
        ("sft", 1, "--tuner_type full --freeze_vit false --freeze_aligner false"),
        ("dpo", 1, "--freeze_vit false --freeze_llm true"),
        ("grpo", 4, "--freeze_aligner false"),
    ]

    def line(method, size, flags):
        batch = f"--per_device_train_batch_size {size} --gradient_accumulation_steps 1 --max_steps 2"
        return argv(method, vision_folder(), rows, f"{batch} {flags}")

    (first, _), _ = on_ranks(recorded, [line(*case) for case in cases], tmp_path)
    for (method, size, flags), steps in zip(cases, first, strict=True):
        assert_same_steps(steps, record(build(line(method, 2 * size, flags))))


@pytest.mark.parametrize(
    "flags", ["--packing true --max_length 200", "--streaming true", "--label_smoothing_factor 1e-9"]
)
def test_other_ways_to_batch_give_the_same_update(flags, vision_folder, data):
    def steps(flags):
        return record(build(argv("sft", vision_folder(), data, f"{ONE_STEP} --freeze_vit false {flags}")))

    assert_same_steps(steps(flags), steps(""))


def test_an_ms_swift_command_runs_and_its_checkpoint_is_whole(vision_folder, data, monkeypatch, tmp_path):
    monkeypatch.setenv("MAX_PIXELS", "200704")
    monkeypatch.setenv("ROOT_IMAGE_DIR", "data")
    for name in ("train.jsonl", "val.jsonl"):
        shutil.copy(data, name)
    words = shlex.split(VISION_SFT.replace("MODEL", vision_folder("qwen2_vl")))
    assert main([*words, "--use_cpu", "--num_train_epochs", "2", "--dataloader_num_workers", "2"]) == 0
    [folder] = (tmp_path / "output").iterdir()
    assert logged(folder, "eval_seq_acc")

    checkpoint = folder / "checkpoint-2"
    model, processor = (
        AutoModelForImageTextToText.from_pretrained(checkpoint),
        AutoProcessor.from_pretrained(checkpoint),
    )
    loss = plain.sft_loss(model.eval(), None, processor, ROWS)
    assert any("visual.blocks" in name and "lora_B" in name and p.any() for name, p in model.named_parameters())

    flags = f"--adapters {checkpoint} {ONE_STEP}"
    trainer = build(argv("sft", vision_folder("qwen2_vl"), data, flags))
    trainer.train()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)


def test_rewards_and_logs_get_the_images(vision_folder, tmp_path):
    objects = {"ref": ["cat"], "bbox": [[10, 6, 30, 18]]}
    rows = [ROWS[0], {"messages": tiny.chat("<image>find <ref-object>"), "images": "wide.png", "objects": objects}]
    Path("spy.py").write_text(
        "import json\nfrom swiftrl.rewards import reward\n@reward\ndef spy(completions, images, objects, prompt_id):\n"
        "    json.dump([images, objects, prompt_id], open('seen.json', 'w'))\n    return [0] * len(completions)\n"
    )
    flags = "--external_plugins spy.py --reward_funcs spy --per_device_train_batch_size 8 --log_completions true"
    data = tiny_vision.write_rows(tmp_path / "data", rows)
    assert main(argv("grpo", vision_folder("qwen2_vl"), data, f"{flags} --max_steps 1")) == 0
    images, given, prompts = json.loads(Path("seen.json").read_text())
    assert images[0] == [{"bytes": None, "path": os.path.abspath("data/a.png")}]
    assert given[::4] == [None, objects | {"scaled_bbox": [[250, 250, 750, 750]]}]
    assert len(set(prompts)) == 2
    [log] = tiny.read_jsonl(next(tmp_path.glob("out/*/completions.jsonl")))
    assert log["prompt"][0].count("<|image_pad|>") == 1
    assert log["media"][4] == [os.path.abspath("data/wide.png")]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dataset audio.jsonl", "audio.jsonl:1 has audio"),
        ("--dataset text.jsonl --freeze_llm true --freeze_vit false", "the data has no images"),
        ("""--processor_kwargs '{"do_resise": false}'""", "Did you mean do_resize?"),
        ("--dataset missing.jsonl", "missing.jsonl:1, absent.png"),
        ("""--model_kwargs '{"max_pixels": "many"}'""", "MAX_PIXELS=many is not a number"),
    ],
)
def test_mistakes_exit_2_before_weights_load(flags, message, vision_folder, data, tmp_path, capsys):
    shutil.copytree(vision_folder(), "weightless", ignore=shutil.ignore_patterns("*.safetensors"))
    tiny.write_jsonl(tmp_path / "text.jsonl", [ROWS[2]])
    tiny.write_jsonl(tmp_path / "audio.jsonl", [ROWS[2] | {"audios": ["a.wav"]}])
    tiny.write_jsonl(tmp_path / "missing.jsonl", [ROWS[0] | {"images": ["absent.png"]}])
    assert main(argv("sft", "weightless", data, flags)) == 2
    assert message in capsys.readouterr().err


def test_media_settings_say_when_they_are_idle(model_folder, vision_folder, data, tmp_path, monkeypatch, capsys):
    text = tiny.write_jsonl(tmp_path / "text.jsonl", [ROWS[2]])
    build(argv("sft", model_folder(), text, "--freeze_vit false"))
    assert "VIDEO_MIN_TOKEN_NUM, --freeze_vit: no effect, since the model takes only text" in capsys.readouterr().err
    assert build(argv("sft", vision_folder("gemma3"), text, "--vit_lr 1")).runner.mode.share_prefix
    printed = capsys.readouterr().err
    assert "VIDEO_MIN_TOKEN_NUM: no effect" in printed
    assert "--vit_lr: no effect" in printed


@pytest.mark.parametrize("family", PARTS)
@pytest.mark.parametrize(
    "flags",
    [
        "--torch_dtype bfloat16 --freeze_aligner false",
        "--bf16 true --tuner_type full --freeze_vit false",
        "--quant_bits 8 --freeze_vit false",
        pytest.param("--use_cpu false --torch_dtype bfloat16 --freeze_vit false", marks=pytest.mark.gpu),
        pytest.param("--use_cpu false --torch_dtype float16 --freeze_aligner false", marks=pytest.mark.gpu),
    ],
)
def test_lower_precision_keeps_the_fast_path(family, flags, vision_folder, data):
    trainer = build(
        argv("grpo", vision_folder(family), data, f"--per_device_train_batch_size 24 --max_steps 1 {flags}")
    )
    assert trainer.runner.mode.share_prefix
    assert trainer.method.generation.engine.shared
    quantised = {part(family, name) for name, layer in trainer.model.named_modules() if "8bit" in type(layer).__name__}
    assert quantised == ({"llm"} if "quant" in flags else set())
    if scaler := trainer.accelerator.scaler:  # its first scale overflows, and that step would be skipped
        scaler._init_scale = 256.0
    steps = record(trainer)
    assert steps.logs[0]["sampler/log_prob_gap"] < 0.1
    assert len({part(family, name) for name, gradient in steps.gradients[0].items() if gradient.any()}) == 2


def test_a_resumed_run_ends_where_the_whole_run_does(vision_folder, data, tmp_path):
    flags = "--per_device_train_batch_size 8 --max_steps 2 --save_strategy steps --save_steps 1 --freeze_vit false"
    line = argv("grpo", vision_folder(), data, f"{flags} --vit_lr 0.05")
    assert main(line) == 0
    [whole] = tmp_path.glob("out/v0*")
    assert main([*line, "--resume_from_checkpoint", str(whole / "checkpoint-1")]) == 0
    [resumed] = tmp_path.glob("out/v1*")
    torch.testing.assert_close(weights(resumed / "checkpoint-2"), weights(whole / "checkpoint-2"))
