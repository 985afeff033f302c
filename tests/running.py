"""Running swiftrl in the tests' own process, and recording what reaches the optimizer."""

import os
import shlex
import socket
import subprocess
import sys
from dataclasses import dataclass, field

import torch
from safetensors.torch import load_file
from transformers import TrainerCallback
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from swiftrl.commands.assemble import assemble
from swiftrl.commands.train import prepare
from swiftrl.options.groups.model import ModelFlags, TunerFlags
from swiftrl.options.groups.vision import VisionFlags
from swiftrl.options.options import flags_in
from swiftrl.options.parser import parse
from swiftrl.packing.forward import KEYWORD as HEAD
from swiftrl.planning import build_job
from swiftrl.planning.sizes import measure
from tests import tiny
from tests.conftest import ROOT

PLUGIN = ROOT / "tests" / "rewards_plugin.py"
SAMPLING = "--max_completion_length 10 --stop_words e t"  # the stop words make completions of uneven lengths
# Without a time limit the rewards run in the trainer, which saves starting a worker. tests/rewards has the workers.
REWARDED = f"--external_plugins {PLUGIN} --reward_funcs checksum --reward_timeout 0 {SAMPLING}"
COMMANDS = {
    "sft": "sft",
    **{name: f"rlhf --rlhf_type {name}" for name in ("dpo", "kto", "orpo", "simpo", "cpo", "rm")},
    "grpo": f"rlhf --rlhf_type grpo {REWARDED} --num_generations 4",
    "ppo": f"rlhf --rlhf_type ppo {REWARDED}",
    "gkd": f"rlhf --rlhf_type gkd {SAMPLING}",
}
# Adam's first steps follow the gradient's sign, which would magnify rounding; a large epsilon makes them smooth.
EXACT = (
    "--use_cpu true --torch_dtype float32 --lora_dropout 0 --max_grad_norm 0 --adam_epsilon 1 --learning_rate 0.02 "
    "--lr_scheduler_type constant --logging_steps 1 --save_strategy no --report_to none --dataset_shuffle false "
    "--train_dataloader_shuffle false --gradient_checkpointing false --write_report false"
)


SIZES = {}  # what the planner has measured in this process


def measure_once(options, source, **kind):
    """Tracing a model for its memory plan is a fifth of a tiny run, and the tests use few models and tunings."""
    if options.adapters or options.resume_from_checkpoint:
        return measure(options, source, **kind)
    flags = [getattr(options, name) for name in (*flags_in(ModelFlags, TunerFlags, VisionFlags), *ALSO_MEASURED)]
    key = repr((source.config.to_json_string(), source.context_size, source.is_vlm, flags, kind))
    if key not in SIZES:
        SIZES[key] = measure(options, source, **kind)
    return SIZES[key]


ALSO_MEASURED = ("bf16", "fp16", "use_cpu", "tuned_layers", "deepspeed")
build_job.measure = measure_once


def argv(method, model, data, flags=""):
    return shlex.split(f"{COMMANDS[method]} --model {model} --dataset {data} --output_dir out {EXACT} {flags}")


def build(words):
    return assembled(words).trainer


def assembled(words):
    # What an earlier run under DeepSpeed leaves behind in this process.
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
    unset_hf_deepspeed_config()
    options = parse(words)
    return assemble(*prepare(options))


@dataclass
class Steps(TrainerCallback):
    losses: list = field(default_factory=list)
    gradients: list = field(default_factory=list)
    passes: list = field(default_factory=list)  # (trains, tokens) of each scoring pass
    logs: list = field(default_factory=list)
    weights: list = field(default_factory=list)  # those that train, as each step began
    critic: object = None

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.gradients.append({n: p.grad.clone().cpu() for n, p in self.named(model) if p.grad is not None})

    def on_step_begin(self, args, state, control, model, **kwargs):
        self.weights.append({name: p.detach().clone() for name, p in self.named(model) if p.requires_grad})

    def named(self, model):
        return [*model.named_parameters(), *(self.critic.named_parameters("critic") if self.critic else ())]

    def on_log(self, args, state, control, logs, **kwargs):
        if "loss" in logs:
            self.losses.append(logs["loss"])
            self.logs.append(dict(logs))

    @property
    def trained_tokens(self):
        return [tokens for trains, tokens in self.passes if trains]


def record(trainer):
    """Train from perturbed weights."""
    steps = Steps()

    def count(module, args, kwargs):
        if HEAD in kwargs or kwargs.get("fused_lm_head"):  # ours, or stock TRL's
            steps.passes.append((torch.is_grad_enabled(), kwargs["input_ids"].numel()))

    tiny.perturb(trainer.model)
    if hasattr(trainer, "runner") and trainer.runner.models.critic:
        steps.critic = tiny.perturb(trainer.runner.models.trained.critic, seed=2)
    trainer.add_callback(steps)
    model = trainer.model.get_base_model() if hasattr(trainer.model, "peft_config") else trainer.model
    model.register_forward_pre_hook(count, with_kwargs=True)
    trainer.train()
    steps.critic = None
    return steps


def on_ranks(function, cases, folder, count=2):
    """Call `function` on each case, in one launch from `folder`. Returns each rank's results, and what was printed."""
    torch.save((function.__module__, function.__name__, cases), folder / "cases.pt")
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", str(count), "--nnodes", "1"]
    launch += ["--master_addr", "127.0.0.1", "--master_port", str(free_port()), "-m", "tests.on_ranks"]
    done = subprocess.run(launch, cwd=folder, env=environment(), capture_output=True, text=True, timeout=900)
    if done.returncode:
        errors = sorted(folder.glob("error*.txt"))
        raise AssertionError(errors[0].read_text() if errors else done.stdout[-1500:] + done.stderr[-9000:])
    return [torch.load(folder / f"rank{rank}.pt", weights_only=False) for rank in range(count)], done.stdout


def each(case):
    """For `on_ranks`, where each case brings its own function."""
    return case[0](case[1])


def recorded(words):
    return record(build(words))


def environment(**variables):
    """For a process of swiftrl's: it finds the tests, and stays on loopback."""
    local = {"GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return os.environ | local | {"PYTHONPATH": path} | variables


def swiftrl(words, **variables):
    command = [sys.executable, "-m", "swiftrl", *words]
    return subprocess.run(command, env=environment(**variables), capture_output=True, text=True, timeout=600)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def assert_close(got, expected, name=""):
    """Within 1e-4 of the expected tensor's size."""
    got, expected = torch.as_tensor(got), torch.as_tensor(expected)
    assert got.shape == expected.shape, name
    assert (got - expected).norm() <= 1e-4 * expected.norm() + 1e-7, (name, (got - expected).norm(), expected.norm())


def assert_same_steps(got, expected):
    assert_close(got.losses, expected.losses, "loss")
    assert len(got.gradients) == len(expected.gradients) > 0
    for ours, theirs in zip(got.gradients, expected.gradients, strict=True):
        assert ours.keys() == theirs.keys()
        assert max(gradient.norm() for gradient in theirs.values()) > 1e-3
        for name in theirs:
            assert_close(ours[name], theirs[name], name)


def logged(folder, name):
    return [row[name] for row in tiny.read_jsonl(folder / "logging.jsonl") if name in row]


def weights(checkpoint):
    return load_file(next(checkpoint.glob("*model.safetensors")))


def recipe(name, flags, **variables):
    """Run a script of examples/, with further flags."""
    command = ["bash", ROOT / "examples" / name, *shlex.split(flags)]
    done = subprocess.run(command, env=environment(**variables), capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-5000:]
    return done


def reward_models(trainer):
    rewards = trainer.method.resources.rewards
    return rewards.models if rewards else []


def reward_model_of(trainer):
    """The plugin that calls it."""
    return trainer.method.rewards.scoring.models.runners[0].scorer.rewards[-1].function
