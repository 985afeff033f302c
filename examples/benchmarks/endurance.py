"""Check that a run outlives being killed, and that a long one stays flat. It needs no GPU and downloads nothing.

    python endurance.py kill [--kills 30] [--method grpo] [-- --flag value ...]
    python endurance.py flat [--steps 300]

`kill` sends SIGKILL to a run at random moments, a third of them inside a save, and restarts it with the same
command. Its weights and its log must end as those of a run that was left alone. NPROC_PER_NODE is honoured.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant: {% endif %}"
STEPS_A_KILL = 6


def prepare() -> None:
    """A tiny model that reads bytes, and prompts for it."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(["</s>", *alphabet])}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template=TEMPLATE).save_pretrained("model")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=257, eos_token_id=0, **sizes)).save_pretrained("model")
    Path("rows.jsonl").write_text("".join(json.dumps({"query": f"Count to {n}."}) + "\n" for n in range(20)))


def start(folder: str, method: str, steps: int, flags: list[str]) -> subprocess.Popen:
    words = f"""rlhf --rlhf_type {method} --model model --dataset rows.jsonl --reward_funcs checksum --use_cpu true
        --max_completion_length 16 --per_device_train_batch_size 4 --gradient_accumulation_steps 1 --num_generations 4
        --max_steps {steps} --logging_steps 1 --report_to none --output_dir {folder} --save_total_limit 2
        --resume_from_checkpoint auto --log_completions true""".split()
    words += ["--external_plugins", str(Path(__file__).resolve().with_name("reward.py")), *flags]
    return subprocess.Popen(
        [sys.executable, "-m", "swiftrl", *words], stdout=subprocess.DEVNULL, start_new_session=True
    )


def newest(folder: str) -> Path:
    return max(Path(folder).glob("v*"), key=lambda path: int(path.name[1:].partition("-")[0]))


def steps_logged(folder: str) -> list[dict]:
    rows = map(json.loads, (newest(folder) / "logging.jsonl").read_text().splitlines())
    return [row for row in rows if "step_time" in row]


def wait_until(process: subprocess.Popen, happened: Callable[[], object]) -> None:
    while process.poll() is None and not happened():
        time.sleep(0.001)


def kill_once(process: subprocess.Popen, turn: int, draws: random.Random) -> str:
    """Returns when it was: at the start, between saves, or in one."""
    began = time.time()

    def fresh(pattern: str) -> bool:
        try:
            return any(path.stat().st_mtime > began for path in Path("broken").glob(pattern))
        except OSError:
            return False

    if turn % 10 == 9:
        time.sleep(draws.uniform(0, 6))
    else:
        wait_until(process, lambda: fresh("v*/checkpoint-*"))
        time.sleep(draws.uniform(0, 0.4))
    if turn % 3 == 0:
        wait_until(process, lambda: fresh("v*/.saving/checkpoint-*"))
        time.sleep(draws.uniform(0, 0.02))
    if process.poll() is not None:
        sys.exit(f"the run ended by itself, with code {process.returncode}")
    for victim in [*psutil.Process(process.pid).children(), process]:  # the ranks too, as if the machine had died
        with suppress(psutil.NoSuchProcess):
            victim.send_signal(signal.SIGKILL)
    process.wait()
    return "in a save" if fresh("v*/.saving") else "in training" if fresh("v*/checkpoint-*") else "at the start"


def kill(count: int, method: str, flags: list[str]) -> None:
    steps, draws = STEPS_A_KILL * count + 10, random.Random(0)
    flags = ["--save_steps", "1", "--num_iterations", "3", "--lora_dropout", "0.1", "--learning_rate", "1e-3", *flags]
    moments = Counter(kill_once(start("broken", method, steps, flags), turn, draws) for turn in range(count))
    ends = []
    for folder in ("broken", "whole"):
        if start(folder, method, steps, flags).wait():
            sys.exit(f"the {folder} run failed")
        files = sorted((newest(folder) / f"checkpoint-{steps}").rglob("*.safetensors"))
        log = [(row["global_step/max_steps"], row["loss"], row["grad_norm"]) for row in steps_logged(folder)]
        ends.append(([file.read_bytes() for file in files], log))
    (weights, log), (same_weights, same_log) = ends
    print(f"{count} kills in {steps} steps: {dict(moments)}")
    print(f"Weights equal: {bool(weights) and weights == same_weights}. Logs equal: {log == same_log}.")
    sys.exit(not weights or ends[0] != ends[1])


def flat(steps: int, flags: list[str]) -> None:
    process, sizes = start("long", "grpo", steps, ["--save_steps", "50", *flags]), {}
    while process.poll() is None:
        with suppress(OSError, ValueError, psutil.Error):
            family = [root := psutil.Process(process.pid), *root.children(recursive=True)]
            sizes[len(steps_logged("long"))] = sum(member.memory_info().rss for member in family) / 2**20
        time.sleep(1)
    rows, width = steps_logged("long"), steps // 6
    print("| Steps | Median step, ms | Resident, with the reward worker, MiB |\n|---|---|---|")
    for first in range(0, steps, width):
        seconds = median(row["step_time"] for row in rows[first : first + width])
        size = max((size for step, size in sizes.items() if first < step <= min(first + width, steps - 1)), default=0)
        print(f"| {first + 1} to {first + width} | {1000 * seconds:.0f} | {size:.0f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=["kill", "flat"])
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--method", choices=["ppo", "grpo"], default="ppo")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("flags", nargs="*", help="further flags for every run")
    options = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as work:
        os.chdir(work)
        prepare()
        kill(options.kills, options.method, options.flags) if options.check == "kill" else flat(
            options.steps, options.flags
        )
