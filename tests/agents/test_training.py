"""Training on multi-turn episodes, against a plain computation with one row for each turn."""

import json
import shlex
from collections import defaultdict
from copy import deepcopy
from pathlib import Path
from statistics import fmean, stdev

import pytest
import torch
import transformers as hf
from peft import get_peft_model

from swiftrl.cli import main
from swiftrl.model.load import causal_lm
from swiftrl.packing.media import padded_inputs
from swiftrl.rollout.sampler import SamplerSession
from tests import tiny, tiny_vision
from tests.agents.playing import PLUGIN, SCHEDULED, TRL_PLUGIN, write
from tests.conftest import ROOT
from tests.distributed.outcomes import TRAINING, assert_same_outcome, outcome
from tests.distributed.test_zero import LOCKSTEP, ZERO3
from tests.running import EXACT, assert_close, build, logged, on_ranks, record, weights

TOOLS = f"--tools {TRL_PLUGIN}:calculator --reward_funcs {TRL_PLUGIN}:checksum"
ROOMS = f"--external_plugins {PLUGIN} --gym_env rooms"
TEMPERATURE, BETA = 0.9, 0.1


@pytest.fixture
def rows(tmp_path):
    return tiny.write_jsonl(tmp_path / "rows.jsonl", [{"messages": row["messages"][:1]} for row in tiny.rows(16)])


def words(model, data, flags, method="grpo --num_generations 4 --per_device_train_batch_size 8"):
    short = "--max_completion_length 8 --max_turns 4 --max_steps 1" + " --reward_timeout 0" * ("gkd" not in method)
    return shlex.split(
        f"rlhf --rlhf_type {method} --model {model} --dataset {data} --output_dir out {EXACT} {short} {flags}"
    )


@pytest.fixture
def turns(monkeypatch):
    """Each episode's requests and completions, as the engine saw them."""
    seen, requests = defaultdict(list), {}
    add_request, step = SamplerSession.add_request, SamplerSession.step

    def noting_request(session, request):
        requests[key := add_request(session, request)] = request
        return key

    def noting_step(session):
        outputs = step(session)
        for output in outputs:
            seen[requests[output.request_id].episode].append((requests[output.request_id], output.completions[0]))
        return outputs

    monkeypatch.setattr(SamplerSession, "add_request", noting_request)
    monkeypatch.setattr(SamplerSession, "step", noting_step)
    return seen


def plain_log_probs(model, request, completion):
    ids = torch.tensor([request.prompt_ids + completion.token_ids])
    inputs = padded_inputs(causal_lm(model), [request.media], torch.ones_like(ids), False) if request.media else {}
    inputs.pop("position_ids", None)  # which the model then finds itself
    logits = model(input_ids=ids, **inputs).logits[0, len(request.prompt_ids) - 1 : -1]
    return (logits / TEMPERATURE).log_softmax(-1).gather(1, ids[0, len(request.prompt_ids) :, None])[:, 0]


def assert_plain_grpo(folder, data, flags, turns, auto=hf.AutoModelForCausalLM):
    trainer = build(words(folder, data, f"{flags} --beta {BETA} --log_completions true"))
    steps = record(trainer)
    config = trainer.model.peft_config["default"]
    model = get_peft_model(auto.from_pretrained(folder), deepcopy(config)).eval()
    assert not model.load_state_dict(steps.weights[0], strict=False).unexpected_keys
    (log,) = tiny.read_jsonl(Path(trainer.args.output_dir, "completions.jsonl"))

    terms = []
    for episode, reward in enumerate(log["reward"]):
        group = log["reward"][episode // 4 * 4 :][:4]
        ours = torch.cat([plain_log_probs(model, *turn) for turn in turns[episode]])
        assert_close([p for _, completion in turns[episode] for p in completion.log_probs], ours.detach())
        with model.disable_adapter(), torch.no_grad():
            gap = torch.cat([plain_log_probs(model, *turn) for turn in turns[episode]])
        gap, advantage = gap - ours, (reward - fmean(group)) / (stdev(group) + 1e-4)
        terms.append(-(ours - ours.detach()).exp() * advantage + BETA * (gap.exp() - gap - 1))
    loss = torch.cat(terms).mean() if "dapo" in flags else torch.stack([each.mean() for each in terms]).mean()
    loss.backward()

    assert len({len(own) for own in turns.values()}) > 1 or "multi_turn_scheduler" in flags
    assert steps.losses[0] == pytest.approx(loss.item(), rel=1e-4, abs=1e-6)
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    assert gradients.keys() == steps.gradients[0].keys() and max(map(torch.norm, gradients.values())) > 1e-3
    for name, gradient in gradients.items():
        assert_close(steps.gradients[0][name], gradient, name)
    assert steps.logs[0]["sampler/log_prob_gap"] < 1e-4
    return steps, log


@pytest.mark.parametrize(
    ("name", "family", "flags"),
    [
        ("qwen2_5", "qwen2", TOOLS),
        ("qwen2_5", "qwen2", f"{SCHEDULED} --multi_turn_scheduler appending --loss_type dapo"),
        ("qwen3", "qwen3", f"{TOOLS} --max_tokens_per_micro_batch 700 --gradient_checkpointing true"),
        ("qwen3", "qwen3", f"{ROOMS} --enable_thinking true"),
        ("qwen3", "qwen3", f"{ROOMS} --padding_free false --loss_type dapo"),
        ("qwen3_5_think", "hybrid", ROOMS),
    ],
    ids=["tools", "continued", "qwen3 tools", "qwen3 reasoning", "padded", "hybrid"],
)
def test_loss_and_gradients_are_those_of_one_row_a_turn(name, family, flags, talking, rows, turns):
    _, log = assert_plain_grpo(talking(name, family=family), rows, flags, turns)
    assert any("from_token" in part for episode in log["episode"] for part in episode) == (flags != TOOLS)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
def test_the_same_with_an_image_in_each_observation(family, vision_folder, tmp_path, turns):
    data = tiny_vision.write_rows(tmp_path / "data", tiny_vision.ROWS[1:3])
    flags = f"{SCHEDULED} --multi_turn_scheduler looking --max_turns 3"
    assert_plain_grpo(vision_folder(family), data, flags, turns, hf.AutoModelForImageTextToText)
    assert [len(request.media.items) for request, _ in turns[0]] == [1, 2, 3]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3"])
def test_each_token_is_computed_about_once(name, talking, tmp_path, turns):
    """8 episodes of 6 turns, after a prompt of 1,000 tokens."""
    data = tiny.write_jsonl(tmp_path / "long.jsonl", [{"messages": tiny.chat("the red cat sat " * 250)}])
    flags = f"{SCHEDULED} --multi_turn_scheduler asking --max_turns 6 --num_generations 8 --beta 0"
    trainer, sampled = build(words(talking(name), data, flags)), []
    embeddings = trainer.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(
        lambda _, args: sampled.append(args[0].numel() * (not torch.is_grad_enabled()))
    )
    trained = sum(record(trainer).trained_tokens)
    tree, size = {}, 0
    for request, completion in (turn for own in turns.values() for turn in own):
        node = tree
        for token in request.prompt_ids + completion.token_ids[:-1]:
            size += token not in node
            node = node.setdefault(token, {})
    print(f"tree {size}, sampling {sum(sampled)}, training {trained}")
    assert [len(own) for own in turns.values()] == [6] * 8 and len(turns[0][0][0].prompt_ids) > 1000
    assert size <= sum(sampled) <= 1.1 * size and size <= trained <= 1.1 * size


@pytest.mark.parametrize("method", ["ppo", "gkd"])
def test_ppo_and_gkd_do_not_depend_on_the_tree(method, talking, rows):
    own = f"--lmbda 1 --teacher_model {talking('qwen3', family='qwen3')}" if method == "gkd" else ""
    line = f"{ROOMS} {own} --per_device_train_batch_size 4 --gradient_accumulation_steps 1"
    shared, padded = (
        record(build(words(talking("qwen3"), rows, f"{line} --padding_free {on}", method))) for on in (1, 0)
    )
    assert shared.logs[0]["num_turns"] > 1.5 and shared.logs[0]["sampler/log_prob_gap"] < 1e-4
    assert sum(shared.trained_tokens) < sum(padded.trained_tokens) / 2
    assert_close(shared.losses, padded.losses)
    for name, gradient in padded.gradients[0].items():
        assert_close(shared.gradients[0][name], gradient, name)


def test_a_run_resumes_in_the_middle_of_a_rollout_and_shows_its_episodes(talking, rows, capsys):
    saving = "--max_steps 4 --steps_per_generation 2 --save_strategy steps --save_steps 1 --add_version false"
    shown = f"--log_completions true --write_report true --val_dataset {rows}#2 --eval_steps 4 --reward_timeout 60"
    line = words(
        talking("qwen3"), rows, f"--environment {TRL_PLUGIN}:Counter --reward_funcs {TRL_PLUGIN}:checksum {saving}"
    )
    assert main([*line, *shown.split()]) == 0
    assert main([*line, "--resume_from_checkpoint", "out/checkpoint-1", "--output_dir", "resumed"]) == 0
    whole, resumed = (weights(Path(folder, "checkpoint-4")) for folder in ("out", "resumed"))
    assert all(torch.equal(whole[name], resumed[name]) and whole[name].any() for name in whole)

    printed = capsys.readouterr().out
    assert "Episodes tools calculator; up to 4 turns" in printed and " turns " in printed and " calls " in printed
    calls = logged(Path("out"), "tools/call_frequency")
    assert calls == pytest.approx(logged(Path("out"), "rewards/gym_reward/mean")) and min(calls) > 0
    assert logged(Path("out"), "eval_num_turns") and logged(Path("out"), "time/tools")
    parts = [part for episode in tiny.read_jsonl(Path("out/completions.jsonl"))[0]["episode"] for part in episode]
    assert {"<tool_response>" in part["text"] for part in parts if part["trained"]} == {False}
    assert any("<tool_response>" in part["text"] for part in parts)
    page = Path("out/report.html").read_text()
    assert '<mark title="trained">' in page and "&lt;tool_response&gt;" in page and "<tool_response>" not in page

    infer = f"infer --adapters out/checkpoint-4 --val_dataset {rows} --environment {TRL_PLUGIN}:Counter --max_turns 3"
    assert main(f"{infer} --num_generations 2 --max_new_tokens 8 --result_path scored.jsonl".split()) == 0
    results = tiny.read_jsonl(Path("scored.jsonl"))
    assert len(results) == 32 and "rewards/gym_reward" in capsys.readouterr().out
    assert [row["reward"] for row in results] == [[m["role"] for m in row["messages"]].count("tool") for row in results]
    assert max(row["reward"] for row in results) > 0


FLAKY = """
    import zlib
    from swift.rollout.gym_env import Env, envs
    class Flaky(Env):
        async def reset(self, config):
            return "the cat", {}, ""
        async def step(self, action):
            drawn = zlib.crc32(repr(action).encode())
            assert drawn % %d, "the service is down"
            return "a dog", drawn % 100, True, {}
    envs["flaky"] = Flaky
"""


@pytest.mark.parametrize("method", ["grpo --num_generations 8", "ppo"])
def test_an_episode_that_fails_is_left_out(method, talking, rows, capsys):
    plugin = write("flaky.py", FLAKY.replace("%d", "3"))
    flags = f"--external_plugins {plugin} --gym_env flaky --per_device_train_batch_size 16 --log_completions true"
    trainer = build(words(talking(), rows, f"{flags} --gradient_accumulation_steps 1", method))
    steps = record(trainer)
    (log,) = tiny.read_jsonl(Path(trainer.args.output_dir, "completions.jsonl"))
    failed = [reward is None for reward in log["reward"]]
    assert failed == [bool(error) for error in log["error"]] == [not episode for episode in log["episode"]]
    assert 0 < steps.logs[0]["episodes/failed_ratio"] == fmean(failed) and steps.logs[0]["grad_norm"] > 0
    assert "the service is down" in capsys.readouterr().err
    if method != "ppo":
        scored = [reward for reward in log["reward"][:8] if reward is not None]
        first = failed.index(False)
        assert log["advantages"][first] == pytest.approx((scored[0] - fmean(scored)) / stdev(scored), rel=1e-3)


def test_rows_with_one_placeholder_get_their_own_tasks(talking, tmp_path):
    data = tiny.write_jsonl(tmp_path / "same.jsonl", [{"messages": tiny.chat("why")}] * 4)
    plugin = write("seeded.py", FLAKY.replace("%d", "2**40").replace('"the cat"', 'str(config.data_dict["seed"])'))
    flags = f"--external_plugins {plugin} --gym_env flaky --val_dataset {data} --eval_steps 1 --max_steps 2"
    assert main(words(talking(), data, f"{flags} --log_completions true --add_version false")) == 0
    train, held_out, train_again, held_out_again = (
        set(log["prompt"]) for log in tiny.read_jsonl(Path("out/completions.jsonl"))
    )
    assert len(train | train_again) == len(held_out) == 4 and held_out == held_out_again


def test_a_run_whose_episodes_all_fail_stops(talking, rows, capsys):
    assert (
        main(
            words(talking(), rows, f"--external_plugins {write('flaky.py', FLAKY.replace('%d', '1'))} --gym_env flaky")
        )
        == 2
    )
    printed = capsys.readouterr().err
    assert "8 of the last 8 episodes failed" in printed and "flaky.py:9" in printed


@pytest.mark.slow
def test_an_mcp_server_serves_a_run(talking, rows):
    flags = f"--mcp_servers {ROOT}/examples/agents/mcp_server.py --reward_funcs {TRL_PLUGIN}:checksum --max_steps 2"
    assert main(words(talking(), rows, f"{flags} --add_version false --log_completions true")) == 0
    assert min(logged(Path("out"), "tools/call_frequency")) > 0 == max(logged(Path("out"), "tools/failure_frequency"))
    assert "<tool_response>\\n42\\n" in json.dumps(tiny.read_jsonl(Path("out/completions.jsonl"))[1]["episode"])
    assert min(logged(Path("out"), "grad_norm")) > 0


def test_ranks_with_unequal_turns_train_as_one_process_does(talking, rows, tmp_path):
    """The one held-out row leaves a rank with no episode."""

    def line(size, layout=""):
        flags = f"{ROOMS} {TRAINING} --val_dataset {rows}#1 --eval_steps 3 --max_tokens_per_micro_batch 150"
        return words(talking("qwen3"), rows, f"{flags} --per_device_train_batch_size {size} {layout}")

    (results, _), _ = on_ranks(outcome, [line(6, layout) for layout in (ZERO3, LOCKSTEP)], tmp_path)
    alone = outcome(line(12))
    for got in results:
        assert_same_outcome(got, alone)
        assert_close(got.logged("num_turns"), alone.logged("num_turns"))
