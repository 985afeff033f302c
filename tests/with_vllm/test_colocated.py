"""After every step, a colocated vLLM scores its samples as the trainer does."""

import re
import shlex
from pathlib import Path
from unittest import mock

import pyarrow.parquet
import pytest
import torch
from safetensors.torch import save_file

from swiftrl.errors import UserError
from swiftrl.rollout.engine import Request, Sampling
from swiftrl.rollout.vllm.settings import BATCHED_TOKENS
from swiftrl.train import engines
from tests import tiny, tiny_vision
from tests.architectures import TODAYS_WITH_VLLM
from tests.distributed.test_zero import ZERO3
from tests.options.test_switching import VISION_GRPO
from tests.rollout.sessions import assert_same_when_added_later, assert_streams
from tests.running import build, each, logged, on_ranks, recipe, swiftrl, weights
from tests.train.test_half_precision import share_kept
from tests.with_vllm.watching import ROOMS, assert_engine_follows, watched, words

pytestmark = pytest.mark.vllm
FULL, APART = "--tuner_type full --learning_rate 0.03", "--vllm_enable_lora true"
LINEAR = "--rope_scaling linear --max_model_len 512"
TOWER = "--freeze_vit false --freeze_aligner false"


@pytest.fixture
def rows(tmp_path):
    return tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(24))


@pytest.fixture
def launch(tmp_path):
    def launch(cases, ranks, run=watched):
        results, _ = on_ranks(run, list(cases.values()), tmp_path, ranks)
        for name, seen in zip(cases, results[0], strict=True):
            assert_engine_follows(seen, name, 2 if "resumed" in name else 0)
        return dict(zip(cases, results[0], strict=True))

    return launch


def test_one_rank(launch, model_folder, rows):
    tied, untied, experts = (model_folder(family, wide=True) for family in ("llama", "qwen2", "moe"))
    kept = "--save_strategy steps --save_steps 2 --add_version false --output_dir kept"
    filtered = "--top_k 20 --top_p 0.9 --repetition_penalty 1.2"
    runs = launch(
        {
            "lora": words(untied, rows, f"--target_modules q_proj down_proj --sleep_level 1 {kept} {filtered}"),
            "resumed": words(
                untied, rows, "--target_modules q_proj down_proj --resume_from_checkpoint kept/checkpoint-2"
            ),
            "full": words(tied, rows, f"{FULL} --val_dataset {rows}#2 --eval_steps 1"),
            "apart": words(tied, rows, f"{APART} --use_rslora true --lora_alpha 8 {LINEAR}"),
            "discarded": words(
                untied, rows, f"{APART} --sleep_level 2 --modules_to_save norm --val_dataset {rows}#2 --eval_steps 2"
            ),
            "untied by training": words(
                tied, rows, "--use_dora true --modules_to_save embed_tokens lm_head --learning_rate 0.1"
            ),
            "experts": words(experts, rows, FULL),
            "episodes": words(untied, rows, f"{ROOMS} --sleep_level 1"),
        },
        ranks=1,
    )
    first, *later = runs["lora"].syncs
    assert sorted(first) == sorted(weights(Path(untied)))
    # What changed, with what vLLM fuses it with, and never the embeddings or the rest of the MLP.
    assert {name.split(".")[-2] for sent in later for name in sent} == {
        "q_proj",
        "k_proj",
        "v_proj",
        "o_proj",
        "down_proj",
    }
    assert runs["lora"].calls == ["wake weights", "sync", "wake kv_cache", "sleep 1"] * 4
    assert runs["lora"].requests == {4: 4}
    # The folder's name is part of the key of vLLM's compile cache.
    assert runs["lora"].engine_folder == runs["resumed"].engine_folder != runs["full"].engine_folder
    assert runs["lora"].batched_tokens == BATCHED_TOKENS
    assert len(runs["full"].syncs) == 5  # an evaluation and the rollout after it share one
    assert max(runs["full"].logged("eval_sampler/log_prob_gap")) < 1e-4
    assert all(".lora_" in name for sent in runs["apart"].syncs[1:] for name in sent)
    assert len(runs["discarded"].syncs) > 5  # even with no step between
    assert len(set(map(len, runs["discarded"].syncs))) == 1
    assert runs["episodes"].calls == runs["lora"].calls  # one sync for a rollout, however many turns it has
    # A group's first turns are one request, and each later turn is its own.
    assert runs["episodes"].requests == {4: 4, 1: 4 * sum(runs["episodes"].logged("num_turns")) - 16}


def test_todays_families(model_folder, rows, tmp_path):
    """gpt-oss's sinks and experts bypass vLLM's layerwise reload, and vLLM has its own default for Llama 4."""
    cases = {family: words(model_folder(family, wide=True), rows) for family in ("granite_hybrid", "llama4")}
    cases["gpt_oss"] = words(model_folder("gpt_oss", wide=True), rows, FULL)
    # vLLM's CPU build has gated delta nets only in bfloat16.
    tiny_vision.save("qwen3_5", folder := Path("qwen3_5").resolve(), wide=True)
    cases["qwen3_5_vl"] = words(folder, rows, "--torch_dtype bfloat16")
    work = [(watched, line) for line in cases.values()] + [(refusal_without_the_fix_for_gpt_oss, cases["gpt_oss"])]
    ((*runs, refusal),), _ = on_ranks(each, work, tmp_path, 1)
    assert list(cases) == TODAYS_WITH_VLLM
    for name, seen in zip(cases, runs, strict=True):
        assert_engine_follows(seen, name, tolerance=0.05 if name == "qwen3_5_vl" else 1e-4)
    assert "weights that the sync did not set" in refusal and "experts" in refusal


def refusal_without_the_fix_for_gpt_oss(words):
    unfixed = mock.patch("swiftrl.rollout.vllm.worker.Update._for_gpt_oss", lambda update, weights: weights)
    with unfixed, pytest.raises(UserError) as refusal:
        watched(words)
    return str(refusal.value)


def watched_with_tf32(words):
    torch.backends.fp32_precision = "tf32"  # as --tf32 true does on a GPU
    return watched(words)


def test_vllm_and_the_trainer_keep_their_own_precision(model_folder, rows, tmp_path):
    line = words(model_folder("qwen2", wide=True), rows, "--torch_dtype bfloat16 --max_steps 1")
    ((seen,),), _ = on_ranks(watched_with_tf32, [line], tmp_path, 1)
    assert seen.requests and not seen.under_autocast and seen.matmul_precision == "tf32"
    assert seen.logged("sampler/log_prob_gap")[0] < 0.05


def watched_after_sessions(words):
    """Before training, each rank adds its own requests at its own steps. Then the second rank has none."""
    build_engine = engines.build_engine

    def build_and_check(*arguments):
        engine, rank, greedy = build_engine(*arguments), torch.distributed.get_rank(), Sampling(temperature=0)
        requests = [Request([5 + rank, *range(9, 10 + index)], 1, 9 - index, 0) for index in range(3 + rank)]
        assert_same_when_added_later(engine, requests, greedy, seed=rank)
        if rank == 0:
            assert_streams(engine, Request([5, 6], 1, 5, 0, stream=True), greedy)
        else:
            assert engine.generate([], greedy) == []
        engine.weight_version.discard()  # so that training still begins with a full sync
        return engine

    with mock.patch("swiftrl.train.engines.build_engine", build_and_check):
        return watched(words)


def test_two_ranks(launch, rows, tmp_path):
    config = tiny.widened(tiny.CONFIGS["qwen2"]())
    config.num_hidden_layers, config.layer_types = 6, ["full_attention"] * 6
    model = tiny.hf.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(deep := tmp_path / "deep")
    tiny.tokenizer().save_pretrained(deep)
    kept = "--save_strategy steps --save_steps 2 --add_version false --output_dir kept"
    split = "--vllm_tensor_parallel_size 2"
    segments = set(Path("/dev/shm").glob("*cpushm*"))
    runs = launch(
        {
            "by layer": words(deep, rows, f"{FULL} {ZERO3}"),
            "in 2": words(deep, rows, f"{FULL} {ZERO3} --move_model_batches 2 --sleep_level 2"),
            "in 3": words(deep, rows, f"{ZERO3} --move_model_batches 3 {kept}"),
            "resumed": words(deep, rows, f"{ZERO3} {APART} --resume_from_checkpoint kept/checkpoint-2"),
            "split": words(deep, rows, f"{split} --per_device_train_batch_size 6"),  # a group lies on both ranks
            "split episodes": words(deep, rows, f"{split} {ROOMS} --val_dataset {rows}#1 --eval_steps 4"),
            "split apart": words(deep, rows, f"{split} {APART} --sleep_level 2"),
        },
        ranks=2,
        run=watched_after_sessions,
    )
    layer = sum(parameter.nbytes for parameter in model.model.layers[0].parameters())
    assert (runs["by layer"].peak_gathered, runs["in 2"].peak_gathered) == (layer, 3 * layer)
    assert 2 * layer < runs["in 3"].peak_gathered < 2.5 * layer  # with their adapters
    together = {frozenset(re.findall(r"layers\.(\d)", " ".join(names))) for names in runs["in 3"].gathered}
    assert together == set(map(frozenset, ("", "01", "23", "45")))
    assert runs["split"].requests == {4: 12}
    assert set(Path("/dev/shm").glob("*cpushm*")) == segments  # one left behind would stop the next such run


def test_vllm_follows_the_policy_in_each_layout(launch, model_folder, rows):
    """These have their own launch, since a process keeps the KV cache of each engine that it has started."""
    dense, experts = (model_folder(family, wide=True) for family in ("qwen2", "moe"))
    runs = launch(
        {
            "fsdp": words(dense, rows, "--fsdp fsdp2 --sequence_parallel_size 2"),
            "expert": words(experts, rows, f"{FULL} --deepspeed zero1 --expert_parallel_size 2"),
            # This one is last, since DeepSpeed keeps its groups of ranks.
            "tensor": words(dense, rows, f"{FULL} --deepspeed zero2 --deepspeed_autotp_size 2"),
        },
        ranks=2,
    )
    assert all("sync" in run.calls for run in runs.values())


def test_images_and_clips(launch, tmp_path, monkeypatch):
    monkeypatch.setenv("VIDEO_MIN_TOKEN_NUM", "2")
    data = tiny_vision.write_rows(tmp_path / "data")
    stills = tiny_vision.write_rows(tmp_path / "stills", tiny_vision.ROWS[:4])
    settings = {"qwen2_5_vl": f"{TOWER} {APART}", "qwen2_vl": "", "qwen3_vl": f"{TOWER} {FULL}"}
    settings |= dict.fromkeys(("idefics3", "llava"), f"{TOWER} --dataset {stills}")
    settings["idefics3"] = f"--dataset {stills} --sleep_level 2"  # which discards its frozen tower too
    for family in settings:
        tiny_vision.save(family, tmp_path / family, wide=True)
    # vLLM knows LLaVA's weights by the names that its published checkpoints have.
    stored = weights(tmp_path / "llava")
    published = {name.replace("vision_tower.", "vision_tower.vision_model."): w.clone() for name, w in stored.items()}
    save_file(published, tmp_path / "llava" / "model.safetensors", {"format": "pt"})
    # Every rollout shows the same media, so features that outlived an update would be used again.
    batch = {family: f"--per_device_train_batch_size {24 if 'qwen' in family else 16}" for family in settings}
    runs = launch({name: words(tmp_path / name, data, f"{batch[name]} {flags}") for name, flags in settings.items()}, 1)
    later = runs["qwen2_5_vl"].syncs[1]
    assert {".lora_" in name for name in later if "visual" in name} == {False}
    assert {".lora_" in name for name in later if "visual" not in name} == {True}
    assert not any("visual" in name for name in runs["qwen2_vl"].syncs[1])


def test_a_3x_vision_command_trains_as_written(tmp_path):
    tiny_vision.save("qwen2_5_vl", "MODEL", wide=True)
    config = Path("MODEL/config.json")
    config.write_text(config.read_text().replace('"max_position_embeddings": 1024', '"max_position_embeddings": 4096'))
    tiny_vision.write_rows(tmp_path, tiny_vision.ROWS[:4])
    for name in ("train.jsonl", "val.jsonl"):
        Path(name).write_text(Path("rows.jsonl").read_text())
    Path("plugin.py").write_text(
        "from swift.plugin import ORM, orms\n"
        "class Length(ORM):\n"
        "    def __call__(self, completions, **kwargs):\n"
        "        return [len(text) / 20 for text in completions]\n"
        "orms['custom_acc'] = orms['custom_format'] = Length\n"
    )
    shorter = ["--max_steps", "3", "--max_completion_length", "8"]
    done = swiftrl([*shlex.split(VISION_GRPO), *shorter], NPROC_PER_NODE="2", MAX_PIXELS="200704")
    assert done.returncode == 0, done.stderr[-5000:]
    assert "ZeRO-3 with the optimizer and weights offloaded" in done.stdout
    assert "tensor parallel 2" in done.stdout and "--deepspeed zero2" in done.stdout
    idle, advice = (line for line in done.stderr.splitlines() if "--sleep_level" in line)  # each is said once
    assert "no effect on memory" in idle and "memory allows" in advice and "--sleep_level 0" in advice
    assert all(line.startswith("note: ") for line in done.stderr.splitlines()), done.stderr
    (folder,) = Path("output").iterdir()
    assert 0 < max(logged(folder, "sampler/log_prob_gap")) < 0.1
    trained = weights(folder / "checkpoint-3")
    assert all(weight.any() for name, weight in trained.items() if "lora_B" in name)
    assert any("visual" in name for name in trained)


def test_gspo_on_verls_data_and_reward(model_folder):
    rows = [
        {
            "data_source": "sums",
            "prompt": tiny.chat("one two three " * 60 if index == 3 else f"{index} and one"),
            "reward_model": {"style": "rule", "ground_truth": str(index % 10)},
            "extra_info": {"index": index},
        }
        for index in range(40)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "train.parquet")
    smaller = "--per_device_train_batch_size 10 --gradient_accumulation_steps 2 --generation_batch_size 160"
    flags = f"--model {model_folder('qwen2', wide=True)} {smaller} --max_length 60 --max_completion_length 24"
    flags += " --max_steps 4 --logging_steps 1 --learning_rate 1e-3"
    done = recipe("full_size/2_gspo.sh", flags, TRAIN="train.parquet", NPROC_PER_NODE="2")
    assert (
        "1 x it is longer than --max_length 60" in done.stdout and "tensor parallel 2, adapters merged" in done.stdout
    )
    (folder,) = Path("output/gspo").iterdir()
    assert 0 < logged(folder, "rewards/compute_score/mean")[0] < 1
    assert logged(folder, "clip_ratio/region_mean")[0] == 0 < max(logged(folder, "clip_ratio/region_mean"))
    assert max(logged(folder, "sampler/log_prob_gap")) < 1e-4


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_sleep_and_offload_on_a_gpu(model_folder, rows, tmp_path):
    knobs = "--use_cpu false --offload_model true --offload_optimizer true --vllm_enforce_eager true"
    for flags in ("--sleep_level 1", f"--sleep_level 2 {FULL} {ZERO3}"):  # vLLM allows one sleeping engine a process
        ((seen,),), _ = on_ranks(watched, [words(model_folder("qwen2", True), rows, f"{knobs} {flags}")], tmp_path, 1)
        assert_engine_follows(seen, flags, tolerance=1e-2)
        assert min(seen.logged("time/offload") + seen.logged("time/sleep")) > 0


def kept_by_engine(words):
    """The share of the adapters' update that the engine's own down projections hold, after a last sync."""
    trainer = build(words)
    trainer.train()
    trainer.evaluate()

    def read(model):
        """On a CPU vLLM repacks its weights, so they are read by a product with the identity."""
        identity = torch.eye(64, dtype=torch.bfloat16, device=trainer.args.device)
        return {n: layer(identity)[0].T.float() for n, layer in model.named_modules() if n.endswith("down_proj")}

    (held,) = trainer.method.generation.engine.llm.apply_model(read)
    got, exact = {}, {}
    for name, layer in trainer.model.get_base_model().named_modules():
        if name.endswith("down_proj"):
            got[name] = held[name] - layer.base_layer.weight.float()
            exact[name] = layer.get_delta_weight("default").detach()
    return share_kept(got, exact)


def test_an_engine_in_bfloat16_holds_a_small_update(model_folder, rows, tmp_path):
    flags = f"--torch_dtype bfloat16 --learning_rate 5e-5 --adam_epsilon 1e-8 --max_steps 2 --val_dataset {rows}#1"
    ((kept,),), _ = on_ranks(kept_by_engine, [words(model_folder("qwen2", wide=True), rows, flags)], tmp_path, 1)
    assert kept == pytest.approx(1, abs=0.15)
