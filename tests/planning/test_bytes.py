"""The bytes that the plan calls exact, against the tensors of real runs."""

import shlex
from contextlib import nullcontext
from itertools import chain
from unittest.mock import patch

import pytest
import torch
from transformers import TrainerCallback

from swiftrl.distributed.zero import ZeroBackend
from swiftrl.kernels.install import apply_layer_kernels
from swiftrl.model.source import open_config
from swiftrl.options.parser import parse
from swiftrl.planning import activations, sizes, states
from swiftrl.planning.activations import sampler_cache_bytes
from swiftrl.planning.build_job import build_job
from swiftrl.planning.layers import TOKENS
from swiftrl.planning.memory import cache_token_bytes
from swiftrl.planning.meta_trace import TensorBytes
from swiftrl.planning.passes import Pass
from swiftrl.rollout.shared_decoder import SharedDecoder
from tests import tiny, tiny_vision
from tests.running import argv, assembled, each, on_ranks, reward_models

FULL = "--tuner_type full"
STEP = "--max_steps 1 --per_device_train_batch_size 4 --gradient_accumulation_steps 1"


def total(tensors):
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())


def trained(words):
    """The run, and the bytes of its gradients."""
    run, gradients = assembled(words), []

    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            weights = [p for model in run.trainer.runner.models.all for p in model.parameters()]
            gradients.append(total(p.grad for p in weights if p.grad is not None))

    run.trainer.add_callback(Watch())
    run.trainer.train()
    return run, gradients[0]


def moments(optimizer):
    return total(value for state in optimizer.state.values() for name, value in state.items() if name != "step")


@pytest.mark.parametrize(
    ("method", "family", "flags"),
    [
        ("sft", "llama", FULL),
        ("sft", "gpt2", "--lora_rank 3"),
        ("sft", "qwen3", "--torch_dtype bfloat16 --modules_to_save lm_head"),
        ("sft", "gemma3", f"{FULL} --torch_dtype bfloat16 --trainable_layers 1"),
        ("dpo", "moe", FULL),
        ("rm", "qwen2", FULL),
        ("ppo", "qwen2", FULL),
        ("ppo", "llama", ""),
        ("sft", "vision", "--freeze_vit false"),
    ],
)
def test_weights_gradients_and_optimizer(method, family, flags, model_folder, tmp_path):
    if family == "vision":
        tiny_vision.save("qwen2_5_vl", model := tmp_path / "seeing")
        tiny_vision.noise(32, 32, 0).save("a.png")
        rows = [row | {"images": ["a.png"]} for row in tiny.rows(8)]
    else:
        model, rows = model_folder(family), tiny.rows(8)
    run, gradients = trained(argv(method, model, tiny.write_jsonl(tmp_path / "rows.jsonl", rows), f"{STEP} {flags}"))
    job, layout, trainer = run.forecast.job, run.forecast.given.layout, run.trainer
    parts = run.forecast.given.memory.phases["training"]
    assert parts["weights"] == total(trainer.model.parameters())
    held = total(p for model in trainer.runner.models.all for p in model.parameters())
    assert sum(parts.get(name, 0) for name in ("weights", "reference", "critic")) == held
    assert states.gradient_bytes(job, layout) == gradients
    assert parts["optimizer"] == moments(trainer.optimizer)


def test_a_reward_model_has_a_line_of_its_own(model_folder, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(16))
    run = assembled(argv("ppo", model_folder(), rows, f"--reward_model {tiny.classifier(tmp_path / 'judge')}"))
    assert run.forecast.given.memory.phases["training"]["reward"] == total(reward_models(run.trainer)[0].parameters())


def shard_bytes(words):
    run, _ = trained(words)
    zero, parts = run.trainer.model_wrapped.optimizer, run.forecast.given.memory.phases["training"]
    weights = [getattr(p, "ds_tensor", p) for p in run.trainer.model.parameters()]
    storages = {weight.untyped_storage().data_ptr() for weight in weights}
    masters = [p for group in zero.optimizer.param_groups for p in group["params"]] or zero.fp32_partitioned_groups_flat
    own = total(p for p in masters if p.untyped_storage().data_ptr() not in storages)
    return (parts["weights"], parts["optimizer"]), (total(weights), own + moments(zero.optimizer))


def stays_whole(words):
    """Whether the first layer does until the last step's backward pass: as planned, and as DeepSpeed has it."""
    run, seen = assembled(words), []
    weight = next(p for name, p in run.trainer.model.named_parameters() if "layers.0.mlp.up_proj" in name)
    backward = ZeroBackend.backward

    def watched(*args, **kwargs):
        seen.append(weight.numel() > 0)
        backward(*args, **kwargs)

    with patch.object(ZeroBackend, "backward", watched):
        run.trainer.train()
    return states.kept_whole(run.forecast.job, run.forecast.given.layout) > 0, seen[-1]


def test_shards_and_what_stays_gathered(model_folder, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(8))

    def case(check, method, flags):
        return check, argv(method, model_folder("qwen2"), rows, f"{STEP} {flags}")

    layouts = [f"zero{stage} --torch_dtype {dtype}" for stage in "23" for dtype in ("float32", "bfloat16")]
    cases = [case(shard_bytes, "sft", f"{FULL} --deepspeed {layout}") for layout in layouts]
    runs = [("dpo", FULL), ("dpo", "--precompute_ref_log_probs true"), ("dpo", ""), ("kto", "")]
    cases += [case(stays_whole, method, f"--deepspeed zero3 --max_steps 4 {flags}") for method, flags in runs]
    for results in on_ranks(each, cases, tmp_path)[0]:
        assert [planned for planned, _ in results] == [found for _, found in results]
        assert [found for _, found in results[len(layouts) :]] == [True, True, False, False]


def job_of(folder, flags=""):
    options = parse(shlex.split(f"sft --model {folder} --dataset d --torch_dtype float32 {flags}"))
    return build_job(options, open_config(options))


@pytest.mark.parametrize("family", ["llama", "qwen3", "moe", "glm4", "gpt2", "hybrid"])
def test_the_cache_is_as_large_as_transformers_own(family, model_folder):
    cache = tiny.model(family)(torch.ones(1, 7, dtype=torch.long), use_cache=True).past_key_values
    held = total(
        x for layer in cache.layers if getattr(layer, "keys", None) is not None for x in (layer.keys, layer.values)
    )
    assert 7 * cache_token_bytes(job_of(model_folder(family)), width=1) == held


@pytest.mark.parametrize(("family", "length"), [("llama", 40), ("hybrid", 4), ("nemotron_h", 4), ("lfm2", 4)])
def test_the_samplers_cache(family, length, model_folder, tmp_path, monkeypatch):
    seen, step = [], SharedDecoder.step

    def watched(decoder, tokens):
        logits = step(decoder, tokens)
        cache = decoder.cache
        seen.append(total(chain(cache.recurrent_states, *(vars(layer).values() for layer in cache.layers))))
        return logits

    monkeypatch.setattr(SharedDecoder, "step", watched)
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"query": "the cat"}, {"query": "the dog"}])
    flags = f"{STEP} --per_device_train_batch_size 8 --max_completion_length {length} --stop_words never"
    job = trained(argv("grpo", model_folder(family), rows, flags))[0].forecast.job
    # The first two steps are the parity check's.
    assert max(seen[2:]) == sampler_cache_bytes(job, 2, job.lengths.longest.prompt, 8, length)


def test_key_heads_are_counted_for_each_layer(tmp_path):
    """As in Gemma 4 31B, the full layer has fewer and wider key heads than the sliding one."""
    tiny.hf.Gemma4TextConfig(**tiny.SIZES, **tiny_vision.GEMMA4_LARGE).save_pretrained(tmp_path)
    policy = job_of(tmp_path).policy
    assert (policy.key_heads, policy.language.keys) == (1, 2 * 8 + 1 * 16)


@pytest.mark.parametrize(
    ("family", "flags", "packs", "stores_scores"),
    [
        ("gpt_oss", "", True, False),
        ("gpt_oss", "--padding_free false", False, True),
        ("gemma2", "", True, True),
        ("hybrid", "", True, False),
        ("deepseek_v4", "", False, True),
    ],
)
def test_the_plan_knows_the_attention_path(family, flags, packs, stores_scores, model_folder):
    job = job_of(model_folder(family), flags)
    assert job.packing.packed == packs
    assert bool(activations._scores(job, job.policy, Pass(1, 1, 0, pairs=1, images=0))) == stores_scores


@pytest.mark.parametrize("family", sorted(tiny.CONFIGS))
def test_every_family_is_traced(family, model_folder, monkeypatch):
    monkeypatch.setattr(sizes, "guessed", lambda *_: None)
    assert job_of(model_folder(family)).policy.language


@pytest.mark.parametrize("tuned", [True, False])
@pytest.mark.parametrize("family", ["llama", "gemma3", "glm4"])
def test_traced_activations_are_those_that_autograd_keeps(family, tuned, model_folder):
    model = tiny.model(family).base_model
    with apply_layer_kernels(model) if tuned else nullcontext(), TensorBytes() as tracker:
        output = model(torch.ones(1, TOKENS, dtype=torch.long), use_cache=False)
    policy = job_of(model_folder(family), f"{FULL} --lora_dropout 0 --tuned_layers {tuned}").policy
    assert output.last_hidden_state.requires_grad and 0.8 * tracker.live < TOKENS * policy.tuned.saved <= tracker.live


def test_tuned_layers_do_the_same_products_and_move_fewer_bytes(model_folder):
    policy = job_of(model_folder("llama")).policy
    assert policy.tuned.flops == policy.language.flops and policy.tuned.traffic < policy.language.traffic
