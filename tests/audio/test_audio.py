import functools
from pathlib import Path

import av
import numpy
import pytest
import torch
import transformers as hf

from swiftrl.cli import main
from swiftrl.data.media.audio import read_audio
from swiftrl.data.media.sources import Source
from swiftrl.data.rows import BadRow
from swiftrl.model.audio_tower import AudioTower
from tests import tiny
from tests.audio import models
from tests.audio.models import CLIPS, FAMILIES, HEARD, RATE, rows_for, tone, write_rows, write_wave
from tests.distributed.outcomes import TRAINING, assert_same_outcome, outcome
from tests.distributed.test_zero import ZERO2, ZERO3
from tests.running import argv, assert_close, build, each, logged, on_ranks, record
from tests.vision import plain
from tests.vision.compare import compare

WHOLE = "--tuner_type full --freeze_vit false --freeze_aligner false"


@pytest.fixture(scope="session")
def audio_folder(tmp_path_factory):
    return functools.cache(lambda family: models.save(family, tmp_path_factory.mktemp(family)))


@pytest.mark.parametrize(
    ("family", "method", "flags"),
    [
        *((family, method, "") for family in FAMILIES for method in ("sft", "grpo")),
        ("qwen2_audio", "dpo", WHOLE),
        ("qwen2_5_omni", "dpo", WHOLE),
        ("gemma4", "dpo", "--freeze_aligner false"),
        ("qwen2_5_omni", "sft", "--tuner_type lora_llm"),
        ("gemma4", "sft", f"{WHOLE} --padding_free false"),
    ],
)
def test_a_step_is_that_of_plain_transformers(family, method, flags, audio_folder, tmp_path):
    rows = rows_for(family)
    trainer = compare(method, audio_folder(family), write_rows(tmp_path / "data", rows), flags, rows)
    assert trainer.runner.mode.share_prefix == ("padding_free" not in flags)
    assert method != "grpo" or trainer.method.engine.shared
    trains_audio = any("audio" in name and weight.requires_grad for name, weight in trainer.model.named_parameters())
    assert trains_audio == bool(flags)


def test_a_clip_is_encoded_once_for_its_group(audio_folder, tmp_path, monkeypatch):
    flags = "--per_device_train_batch_size 4 --gradient_accumulation_steps 2 --max_steps 1"
    trainer = build(argv("grpo", audio_folder("qwen2_audio"), write_rows(tmp_path / "data", HEARD[:2]), flags))
    encoded, run = [], AudioTower._run
    monkeypatch.setattr(AudioTower, "_run", lambda self, clip: encoded.append(clip.key) or run(self, clip))
    record(trainer)
    assert len(encoded) == len(set(encoded)) == 2


def test_image_data_leaves_the_audio_tower_frozen(audio_folder, tmp_path):
    trainer = build(argv("sft", audio_folder("gemma4"), write_rows(tmp_path / "data", models.SEEN[:1]), WHOLE))
    assert not any(weight.requires_grad for name, weight in trainer.model.named_parameters() if "audio" in name)


@pytest.mark.parametrize("family", ["qwen2_audio", "qwen2_5_omni"])
def test_infer_and_export_give_transformers_own_greedy_answer(family, audio_folder, tmp_path):
    data = write_rows(tmp_path / "data", HEARD[:2])
    flags = "--max_steps 2 --save_strategy steps --add_version false --learning_rate 0.5"
    assert main(argv("sft", audio_folder(family), data, flags)) == 0
    line = f"infer --adapters out/checkpoint-2 --val_dataset {data} --temperature 0 --max_new_tokens 5"
    assert main([*line.split(), "--result_path", "answers.jsonl"]) == 0
    assert main(["export", "--adapters", "out/checkpoint-2", "--merge_lora", "true", "--output_dir", "merged"]) == 0
    model, processor = hf.AutoModelForMultimodalLM.from_pretrained("merged"), hf.AutoProcessor.from_pretrained("merged")
    assert type(model) is type(hf.AutoModelForMultimodalLM.from_pretrained(audio_folder(family)))
    model = getattr(model, "thinker", model)
    for row, answer in zip(HEARD, tiny.read_jsonl(Path("answers.jsonl")), strict=False):
        inputs = plain.encode(processor, row, row["messages"][:1], prompt=True)
        ids = model.generate(**inputs, max_new_tokens=5, do_sample=False, eos_token_id=1, suppress_tokens=[2, 3, 6])
        assert processor.decode(ids[0, inputs["input_ids"].size(1) :]).removesuffix("<|im_end|>") == answer["response"]


def test_bad_clips_are_skipped_and_counted(audio_folder, tmp_path):
    names = ["low.wav", "silent.wav", "text.wav", "endless.wav", "blip.wav", "missing.wav", "a.png"]
    data = write_rows(tmp_path / "data", [HEARD[0] | {"audios": [name]} for name in names])
    for name, samples in {"silent": numpy.zeros(RATE), "endless": tone(2.5, 300), "blip": tone(0.01, 300)}.items():
        write_wave(tmp_path / "data" / f"{name}.wav", samples)
    (tmp_path / "data" / "text.wav").write_text("not audio")
    assert main(argv("sft", audio_folder("qwen2_audio"), data, "--max_steps 1 --add_version false --strict false")) == 0
    reasons = [row["reason"] for row in tiny.read_jsonl(Path("out/skipped_rows.jsonl"))]
    expected = ["silent", "damaged", "longer than the model's 2 seconds", "shorter", "missing", "no audio"]
    assert all(part in reason for part, reason in zip(expected, reasons, strict=True))


@pytest.mark.parametrize(
    ("family", "rows", "flags", "message"),
    [
        ("qwen2_audio", models.SEEN[:1], "", "takes only text and audio"),
        ("qwen2_audio", HEARD, """--processor_kwargs '{"size": 3}'""", "is for images"),
    ],
)
def test_media_that_the_model_cannot_take_is_refused(family, rows, flags, message, audio_folder, tmp_path, capsys):
    assert main(argv("sft", audio_folder(family), write_rows(tmp_path / "data", rows), flags)) == 2
    assert message in capsys.readouterr().err


def test_a_clip_reads_the_same_however_it_was_saved(tmp_path):
    def sine(rate):
        return 0.4 * numpy.sin(2 * numpy.pi * 440 * numpy.arange(rate) / rate)

    with av.open(str(tmp_path / "clip.flac"), "w") as container:
        stream = container.add_stream("flac", rate=48000, layout="mono")
        frame = av.AudioFrame.from_ndarray((sine(48000)[None] * 32768).astype("int16"), "s16", "mono")
        frame.sample_rate = 48000
        container.mux([*stream.encode(frame), *stream.encode()])
    stereo = write_wave(tmp_path / "stereo.wav", numpy.stack([1.5 * sine(44100), 0.5 * sine(44100)], axis=1), 44100)
    for source in (Source(str(tmp_path / "clip.flac")), Source(str(stereo)), Source("row", stereo.read_bytes())):
        samples = read_audio(source, RATE, RATE)
        assert len(samples) == RATE and abs(samples - sine(RATE))[50:-50].max() < 1e-3
    assert (
        read_audio(Source(str(write_wave(tmp_path / "a.wav", CLIPS["low.wav"]))), RATE, RATE) == CLIPS["low.wav"]
    ).all()
    with pytest.raises(BadRow, match="damaged"):
        read_audio(Source("list", b"ffconcat version 1.0\nfile a.wav\n"), RATE, RATE)


def first_log_probs(words):
    trainer, scored = build(words), []
    loss = trainer.method.loss
    trainer.method.loss = lambda outputs, units: scored.append(outputs.values["log_probs"]) or loss(outputs, units)
    trainer.train()
    return torch.cat(scored).detach()


def test_mixed_rows_under_zero(audio_folder, tmp_path):
    """The ranks have unequally many clips and images, and in some micro-batches none."""
    cases = [
        ("gemma4", "sft", ZERO3, WHOLE),
        ("qwen2_5_omni", "dpo", ZERO3, ""),
        ("qwen2_audio", "grpo", ZERO3, ""),
        ("qwen2_audio", "sft", ZERO2, f"{WHOLE} --freeze_llm true"),
        ("qwen2_5_omni", "sft", "", "--tuner_type lora_llm"),
    ]

    def words(family, method, layout, flags, ranks):
        rows = rows_for(family)
        size = len(rows) * (4 if method == "grpo" else 1) // ranks
        batch = f"--per_device_train_batch_size {size} --gradient_accumulation_steps 1 --max_tokens_per_micro_batch 90"
        data = write_rows(tmp_path / family, rows)
        return argv(method, audio_folder(family), data, f"{TRAINING} {batch} {flags} {layout}")

    jobs = [(outcome, words(*case, 2)) for case in cases]
    jobs += [(first_log_probs, words(family, "sft", ZERO3, "--max_steps 1", 2)) for family in FAMILIES]
    results, _ = on_ranks(each, jobs, tmp_path)
    for (family, method, _, flags), got in zip(cases, results[0], strict=False):
        assert_same_outcome(got, outcome(words(family, method, "", flags, 1)), (family, method))
    for index, family in enumerate(FAMILIES, len(cases)):
        model = hf.AutoModelForMultimodalLM.from_pretrained(audio_folder(family), attn_implementation="eager")
        processor = hf.AutoProcessor.from_pretrained(audio_folder(family))
        expected = plain.learnt_log_probs(getattr(model, "thinker", model), processor, rows_for(family))
        assert_close(torch.cat([rank[index] for rank in results]).sort().values, expected.sort().values, family)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen2_audio", "gemma4"])
def test_audio_trains_on_a_gpu(family, audio_folder, tmp_path, capsys):
    flags = "--use_cpu false --torch_dtype bfloat16 --per_device_train_batch_size 8 --max_steps 1 --add_version false"
    assert main(argv("grpo", audio_folder(family), write_rows(tmp_path / "data", rows_for(family)), flags)) == 0
    assert "variable-length attention" in (printed := capsys.readouterr()).out and "Falling back" not in printed.err
    assert logged(Path("out"), "sampler/log_prob_gap")[0] < 0.1 and logged(Path("out"), "grad_norm")[0] > 0
