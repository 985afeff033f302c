"""A teacher in GRPO, top-k GKD and sequence-level distillation, against the formulas written out."""

import json
import math
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch

from swiftrl.cli import main
from swiftrl.losses.distillation import divergence
from tests import tiny
from tests.methods.plain import PAIRS, TOKENIZER, distributions, load, log_probs, mean, observe, text_of
from tests.methods.test_against_trl import ROWS
from tests.methods.test_gkd import divergence as full_divergence
from tests.rewards_plugin import checksum
from tests.running import COMMANDS, SAMPLING, argv, assert_same_steps, free_port
from tests.trained import SAVED

ALONE = f"rlhf --rlhf_type grpo {SAMPLING} --num_generations 1"


@pytest.mark.parametrize("rewarded", [True, False])
def test_a_tokens_advantage_gains_the_teachers_log_ratio(rewarded, model_folder, monkeypatch):
    if not rewarded:
        monkeypatch.setitem(COMMANDS, "grpo", ALONE)
    flags = f"--teacher_model {model_folder('granite')} --teacher_kl_coef 0.3 --beta 0 --max_tokens_per_micro_batch 70"
    seen = observe("grpo", model_folder(), flags)
    policy, teacher, (rollout,) = seen.policy(), load(model_folder("granite")), seen.rollouts
    rewards = torch.tensor(checksum([text_of(completion) for _, completion in rollout])).view(-1, 4)
    advantages = ((rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten() * rewarded
    losses, ratios = [], []
    for (prompt, completion), advantage in zip(rollout, advantages, strict=True):
        ratios.append(
            (
                log_probs(teacher, prompt, completion.token_ids) - log_probs(policy, prompt, completion.token_ids)
            ).detach()
        )
        own = log_probs(policy, prompt, completion.token_ids, 0.9)
        losses.append(-((own - own.detach()).exp() * (advantage + 0.3 * ratios[-1])).mean())
    seen.check(mean(losses), {"": policy})
    ratio = torch.cat(ratios)
    assert seen.steps.logs[0]["teacher_kl"] == pytest.approx((ratio.exp() - ratio - 1).mean().item(), rel=1e-3)
    assert ("reward" in seen.steps.logs[0]) == rewarded


def test_with_a_teacher_alone_the_best_checkpoint_is_the_nearest_to_it(model_folder, monkeypatch, capsys):
    monkeypatch.setitem(COMMANDS, "grpo", ALONE)
    data = tiny.write_jsonl(Path("rows.jsonl"), tiny.rows(8))
    flags = f"{SAVED} --teacher_model {model_folder('qwen2')} --val_dataset {data}#3 --save_steps 1 --write_report true"
    assert main(argv("grpo", model_folder(), data, f"{flags} --log_completions true")) == 0
    *rows, last = tiny.read_jsonl(Path("out/logging.jsonl"))
    assert last["best_metric"] == min(row["eval_teacher_kl"] for row in rows if "eval_teacher_kl" in row)
    assert "Held-out teacher_kl" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("beta", "student", "flags"), [(0, "granite", "--tuner_type full"), (0.3, "gemma2", ""), (1, "llama", "")]
)
def test_top_k_compares_both_over_the_teachers_likeliest_tokens(beta, student, flags, model_folder, monkeypatch):
    monkeypatch.setattr("swiftrl.model.head.CHUNK", 7)
    flags += f" --teacher_model {model_folder('qwen3')} --lmbda 0 --beta {beta} --temperature 1.5 --gkd_logits_topk 5"
    seen = observe("gkd", model_folder(student), flags)
    policy, teacher = seen.policy(), load(model_folder("qwen3"))
    policy.set_attn_implementation("eager")
    ours, theirs = (torch.cat([distributions(m, *pair[:2], 1.5).exp() for pair in PAIRS]) for m in (policy, teacher))
    best = theirs.detach().topk(5)
    p, q = (each / each.sum(1, True) for each in (best.values, ours.gather(1, best.indices)))
    m = beta * p + (1 - beta) * q
    jsd = beta * p * (p / m).log() + (1 - beta) * q * (q / m).log()
    seen.check({0: p * (p / q).log(), 1: q * (q / p).log()}.get(beta, jsd).sum(1).mean(), {"": policy})


def test_top_k_over_all_tokens_is_the_whole_divergence_also_in_bfloat16(model_folder):
    flags = f"--teacher_model {model_folder('qwen2')} --lmbda 1"
    whole = observe("gkd", model_folder(), flags).steps
    assert_same_steps(observe("gkd", model_folder(), f"{flags} --gkd_logits_topk {tiny.VOCABULARY}").steps, whole)
    flags += " --lmbda 0 --gkd_logits_topk 20"
    losses = [
        observe("gkd", model_folder(), f"{flags} {dtype}").steps.losses for dtype in ("", "--torch_dtype bfloat16")
    ]
    assert losses[1] == pytest.approx(losses[0], rel=0.03)
    masked = divergence(torch.zeros(1, 3), torch.tensor([[0.0, 0.0, -1e4]]), 0, 1.0)
    assert masked.item() == pytest.approx(math.log(1.5))


def test_seq_kd_trains_on_what_the_teacher_writes(model_folder):
    teacher, prompts = load(model_folder("qwen2")), [{"messages": row["messages"][:1]} for row in ROWS]
    flags = (
        f"--teacher_model {model_folder('qwen2')} --seq_kd true --lmbda 0 --top_k 1 --sft_alpha 0.5 --stop_words qqq"
    )
    seen = observe("gkd", model_folder(), flags, prompts)
    settings = {"do_sample": False, "max_new_tokens": 10}
    rows = [(p, teacher.generate(torch.tensor([p]), **settings)[0, len(p) :].tolist()) for p, *_ in PAIRS]
    policy = seen.policy()
    nll = -torch.cat([log_probs(policy, *row) for row in rows]).mean()
    seen.check(full_divergence(policy, teacher, rows, 0.5, 0.9) + 0.5 * nll, {"": policy})


@contextmanager
def mock_server(fault):
    """It answers as vLLM would, until `fault` says otherwise. tests/with_vllm has the real one."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(200, {"data": [{"id": "teacher"}]})

        def do_POST(self):
            prompt = json.loads(self.rfile.read(int(self.headers["content-length"])))["prompt"]
            if self.path == "/tokenize":
                return self.answer(
                    200, {"tokens": (tiny.other_tokenizer() if fault == "words" else TOKENIZER).encode(prompt)}
                )
            if fault == "slow" and len(prompt) > 6:
                return time.sleep(1.5)
            if fault == "limit":
                return self.answer(400, {"error": {"message": "Requested prompt logprobs of 64, which is over 20"}})
            self.answer(200, {"choices": [{"prompt_logprobs": [{token: {"logprob": -1}} for token in prompt]}]})

        def answer(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{free_port() if fault == 'down' else server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("fault", "words"),
    [("down", "cannot be reached"), ("words", "another vocabulary"), ("limit", "--max_logprobs"), ("slow", "in 0.5 s")],
)
def test_a_teacher_server_that_fails_is_named(fault, words, model_folder, capsys):
    data = tiny.write_jsonl(Path("rows.jsonl"), tiny.rows(8))
    with mock_server(fault) as url:
        assert main(argv("grpo", model_folder(), data, f"--teacher_model_server {url} --vllm_server_timeout 0.5")) == 2
    printed = capsys.readouterr()
    assert words in printed.err and "no effect" not in printed.err and ("Model " in printed.out) == (fault == "slow")


@pytest.mark.parametrize(
    ("method", "flags", "words"),
    [
        ("gkd", "--teacher_model_server http://127.0.0.1:1", "Add --gkd_logits_topk"),
        ("grpo", "--teacher_model_server http://127.0.0.1:1 --teacher_adapters t", "for a local teacher"),
        ("grpo", """--teacher_model_server '[{"url": "a"}]'""", "one URL"),
        ("gkd", "--teacher_model t --teacher_deepspeed zero3", "Add --deepspeed zero0"),
        ("gkd", "--teacher_model t --teacher_deepspeed zero4 --deepspeed zero2", "neither a preset"),
        ("grpo", "--teacher_model t --loss_type real", "no per-token advantage"),
        ("grpo", "--teacher_model t --num_generations 1 --teacher_kl_coef 0", "nothing to learn from"),
    ],
)
def test_mistakes(method, flags, words, capsys):
    assert main(argv(method, "model", "rows.jsonl", f"{flags} --print_config")) == 2
    assert words in capsys.readouterr().err
