"""Compare `swiftrl plan`'s memory and time with runs on the CPU, and print both tables.

    python planning.py [--only WORD ...]

It needs DeepSpeed and an idle machine. Tensor memory is the most bytes that the first rank's tensors hold between two
operations, in the first three steps. A step's time is the least of the next three.
"""

import argparse
import gc
import json
import multiprocessing
import os
import random
import socket
import sys
import tempfile
import weakref
from itertools import combinations
from pathlib import Path

import torch
import transformers as hf
from PIL import Image

from swiftrl.commands.assemble import assemble
from swiftrl.commands.train import prepare
from swiftrl.console import quieten_libraries
from swiftrl.options.parser import parse
from swiftrl.planning.memory import RUNTIME
from swiftrl.planning.meta_trace import TensorBytes

SMOL, SEEING = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
SIZES = {
    "vocab_size": 49152, "hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 8, "head_dim": 32,
    "num_attention_heads": 8, "num_key_value_heads": 2, "max_position_embeddings": 4096, "eos_token_id": 2,
}  # fmt: skip
RANDOM = {  # with random weights, and SmolLM2's tokenizer
    "llama": hf.LlamaConfig(**SIZES, tie_word_embeddings=True),
    "qwen3": hf.Qwen3Config(**SIZES),
    "moe": hf.Qwen3MoeConfig(**SIZES, num_experts=8, num_experts_per_tok=2, moe_intermediate_size=256),
    "gemma3": hf.Gemma3TextConfig(**SIZES),
    "long": hf.Qwen3Config(**SIZES | {"num_hidden_layers": 3, "max_position_embeddings": 2**15}),
}
FULL, KEEP, ZERO = "--tuner_type full", "--gradient_checkpointing false", "--deepspeed zero"
ONE_BY_ONE = "--per_device_train_batch_size 1 --gradient_accumulation_steps 4 --max_tokens_per_micro_batch 1"
LOCKSTEP = f"{ZERO}3 --ds3_gather_for_generation false"
FSDP, SEQUENCE = "--fsdp fsdp2", "--sequence_parallel_size 2"
TENSOR, EXPERT = f"{ZERO}1 --deepspeed_autotp_size 2", f"{ZERO}1 --expert_parallel_size 2"
ONE_ROW = "--per_device_train_batch_size 1 --max_steps 2"
IMAGES = '--per_device_train_batch_size 1 --processor_kwargs {"size":{"longest_edge":%d}}'
# A job is a method, a model, the words of a prompt and of a completion, the ranks and flags; then its layouts.
FITTED = [
    (("sft", "llama", 400, 20, 1, ""), ["", KEEP]),
    (("sft", "qwen3", 20, 100, 1, FULL), [KEEP]),
    (("dpo", "qwen3", 300, 20, 1, FULL), [""]),
    (("sft", "qwen3", 100, 10, 2, FULL), ["", *(f"{ZERO}{stage}" for stage in "123"), f"{ZERO}3 {ONE_BY_ONE}"]),
    (("dpo", "llama", 200, 10, 2, ""), [f"{ZERO}3"]),
    (("grpo", "llama", 200, 8, 2, ""), [KEEP, f"{ZERO}3", LOCKSTEP]),
    (("ppo", "llama", 100, 16, 1, f"{FULL} --num_ppo_epochs 1"), [KEEP]),
    (("ppo", "gemma3", 60, 8, 2, "--num_ppo_epochs 1"), [f"{ZERO}3", LOCKSTEP]),
    (("sft", SEEING, 20, 10, 1, IMAGES % 1024), [""]),
    (("sft", "qwen3", 400, 10, 2, FULL), [FSDP, f"{TENSOR} {KEEP}", f"{SEQUENCE} {KEEP}"]),
    (("sft", "moe", 100, 10, 2, FULL), [EXPERT]),
]
HELD_OUT = [
    (("sft", SMOL, 80, 10, 1, ""), ["", KEEP, ONE_BY_ONE]),
    (("dpo", SMOL, 40, 10, 1, FULL), [""]),
    (("kto", "gemma3", 500, 10, 1, ""), [KEEP]),
    (("rm", "moe", 300, 100, 1, FULL), [KEEP]),
    (("sft", "moe", 200, 5, 1, ""), ["", KEEP]),
    (("gkd", "gemma3", 100, 40, 1, "--lmbda 0 --teacher_model qwen3"), [""]),
    (("grpo", "qwen3", 600, 16, 1, f"{FULL} --beta 0"), ["", KEEP]),
    (("simpo", "moe", 200, 10, 2, FULL), [KEEP, f"{ZERO}2", f"{ZERO}3"]),
    (("grpo", "gemma3", 100, 8, 2, FULL), [KEEP, f"{ZERO}3", LOCKSTEP]),
    (("kto", "qwen3", 150, 20, 2, ""), [f"{ZERO}3"]),
    (("dpo", "gemma3", 300, 10, 2, FULL), [f"{ZERO}3"]),
    (("dpo", SEEING, 20, 10, 1, f"{IMAGES % 512} --freeze_vit false"), ["", KEEP]),
]
HELD_OUT_LAYOUTS = [
    (("dpo", "gemma3", 200, 20, 2, FULL), [FSDP, f"{TENSOR} {KEEP}"]),
    (("grpo", "llama", 300, 8, 2, ""), [f"{FSDP} {KEEP}", f"{SEQUENCE} {KEEP}"]),
    (("dpo", "moe", 300, 10, 2, FULL), [f"{EXPERT} {KEEP} {ZERO}2", f"{FSDP} {SEQUENCE}"]),
    (("sft", "llama", 600, 10, 2, FULL), [TENSOR, f"{SEQUENCE} {ZERO}3"]),
]
LONG_ROW = [
    (("sft", "long", 15360, 1024, 1, ONE_ROW), ["", KEEP]),
    (("sft", "long", 15360, 1024, 2, ONE_ROW), [SEQUENCE, f"{SEQUENCE} {KEEP}"]),
]
WORDS = ["the", "a", "cat", "dog", "sat", "ran", "on", "under", "red", "blue", "tree", "one", "two", "three"]
TRACKED, TIMED = 3, 3  # ZeRO-3 settles in its third step


class HeldBytes(TensorBytes):
    """FSDP2 wraps tensors, and frees a gathered weight by shrinking its storage, so sizes are read again and again."""

    def __init__(self) -> None:
        super().__init__()
        self.storages = weakref.WeakSet()

    def count(self, tensor: torch.Tensor) -> None:
        tensor = getattr(tensor, "_local_tensor", tensor)
        if tensor.is_mkldnn:
            return super().count(tensor)
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta:
            self.storages.add(tensor.untyped_storage())
            if tensor.nbytes > 2**19:
                self.peak = max(self.peak, self.held())

    def held(self) -> int:
        return self.live + sum(storage.nbytes() for storage in self.storages)


class Tracking(hf.TrainerCallback):
    def __init__(self, tracker: HeldBytes) -> None:
        self.tracker = tracker

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 0:
            gc.collect()
            for tensor in gc.get_objects():  # weights that were read from disk came through no operation
                if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided:
                    self.tracker.count(tensor)
            self.tracker.peak = self.at_start = self.tracker.held()

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == state.max_steps // 2:
            self.tracker.__exit__(None, None, None)


def run_rank(words: list[str], variables: dict[str, str], threads: int) -> None:
    os.environ.update(variables)
    os.dup2(2, 1)
    quieten_libraries()
    torch.set_num_threads(threads)
    options = parse(words)
    run, tracker = assemble(*prepare(options)), HeldBytes()
    run.trainer.add_callback(tracking := Tracking(tracker))
    tracker.__enter__()
    run.trainer.train()
    times, planned = (
        [row["step_time"] for row in run.trainer.state.log_history[options.max_steps // 2 : -1]],
        run.forecast.given,
    )
    if variables.get("RANK", "0") == "0":
        sizes = tracker.peak, tracker.peak - tracking.at_start, planned.memory.peak - RUNTIME
        figures = [*(size / 2**20 for size in sizes), min(times), planned.seconds]
        Path("figures.json").write_text(json.dumps(figures))
    os._exit(0)


def write_rows(method: str, model: str, prompt: int, completion: int) -> None:
    draws, rows = random.Random(0), []
    Image.new("RGB", (512, 512), "red").save("picture.png")
    for index in range(40):
        query, response, other = (" ".join(draws.choices(WORDS, k=count)) for count in (prompt, completion, completion))
        own = {"rejected_response": other} if method in ("dpo", "rm", "simpo") else {}
        own |= {"label": index % 2 == 0} if method == "kto" else {"images": ["picture.png"]} if model == SEEING else {}
        rows.append({"query": query} | ({} if method in ("grpo", "ppo") else {"response": response}) | own)
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def measure(job: tuple, layout: str) -> list[float]:
    method, model, prompt, completion, ranks, flags = job
    write_rows(method, model, prompt, completion)
    command = "sft" if method == "sft" else f"rlhf --rlhf_type {method}"
    if method in ("grpo", "ppo"):
        command += f" --reward_funcs checksum --max_completion_length {completion} --num_generations 4"
    words = f"""{command} --model {model} --dataset rows.jsonl --max_steps {TRACKED + TIMED} --use_cpu true
        --per_device_train_batch_size 4 --gradient_accumulation_steps 1 --torch_dtype float32 --logging_steps 1
        --gradient_checkpointing true --max_tokens_per_micro_batch 65536
        --save_strategy no --report_to none {flags} {layout}""".split()
    words += ["--external_plugins", str(Path(__file__).resolve().with_name("reward.py"))]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    group |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks))
    places = [group | {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {} for rank in range(ranks)]
    threads = max(1, len(os.sched_getaffinity(0)) // ranks)
    processes = [multiprocessing.Process(target=run_rank, args=(words, place, threads)) for place in places]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        sys.exit(f"failed: {' '.join(words)}")
    return json.loads(Path("figures.json").read_text())


def main(only: list[str]) -> None:
    for name, config in RANDOM.items():
        hf.AutoModelForCausalLM.from_config(config).save_pretrained(name)
        hf.AutoTokenizer.from_pretrained(SMOL).save_pretrained(name)
    print(f"| Set | Job | Layout | Added in a step | MiB | Planned | Error | Step, s | Planned |\n{'|---' * 9}|")
    verdicts = []
    groups = {"fitted": FITTED, "held out": HELD_OUT, "held out layouts": HELD_OUT_LAYOUTS, "long row": LONG_ROW}
    for group, jobs in groups.items():
        for job, layouts in jobs:
            method, model, prompt, completion, ranks, flags = job
            title = f"{method}, {Path(model).name}, {'full' if FULL in flags else 'LoRA'}, {prompt}+{completion}"
            title, times = title + f", {ranks} ranks" * (ranks > 1), []
            for layout in layouts if any(word in f"{group} {title}" for word in only) else ():
                held, added, planned, seconds, estimated = measure(job, layout)
                times.append((seconds, estimated))
                figures = f"{held:,.0f} | {planned:,.0f} | {planned / held - 1:+.0%} | {seconds:.2f} | {estimated:.2f}"
                print(f"| {group} | {title} | {layout and f'`{layout}`'} | {added:,.0f} | {figures} |", flush=True)
            verdicts += [a[1] < b[1] for a, b in combinations(sorted(times), 2) if b[0] > 1.2 * a[0]]
    print(f"\nOf {len(verdicts)} pairs of layouts whose times differ by over 20%, {sum(verdicts)} are ranked rightly.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[""], help="jobs whose set or name holds one of these")
    multiprocessing.set_start_method("forkserver")  # each run gets a new process, and imports nothing again
    multiprocessing.set_forkserver_preload(["swiftrl.commands.assemble"])
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(parser.parse_args().only)
