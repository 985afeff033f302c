"""Runs parts of `make gpu-check` one after another, which saves the imports. gpu_check.py starts it.

Each line of standard input names a part, and each result goes as a line to the file descriptor that is given.
"""

import gc
import json
import os
import sys
import time
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from accelerate.state import AcceleratorState
from gpu_workloads import FULL, GROUP, TOY, Scale, auto_class, is_vlm, step_work, write_model, write_rows
from workloads import GRPO_BETA, LORA_RANK, read

from swiftrl.planning.hardware import GIB, UNKNOWN, like

PACKAGES = "torch transformers trl peft accelerate triton deepspeed vllm bitsandbytes"
LEFT_OVER = GIB // 4  # if a part leaves more than this allocated, the next one gets a new process


@dataclass(frozen=True)
class Parts:
    scale: Scale
    folder: Path

    def machine(self) -> dict[str, Any]:
        if not torch.cuda.is_available():
            return {"error": "torch finds no GPU. FLAGS=--simulate runs the check on a simulated one"}
        gpu = torch.cuda.get_device_properties()
        versions = {"python": sys.version.split()[0], "cuda": torch.version.cuda}
        for name in PACKAGES.split():
            try:
                versions[name] = version(name)
            except PackageNotFoundError:
                versions[name] = None
        return {"gpu": gpu.name, "gib": round(gpu.total_memory / GIB, 1), "tflops": _rated_tflops(), **versions}

    def write(self, model: str) -> dict[str, Any]:
        write_model(model, self.folder / model)
        return {}

    def parity(self, model: str) -> dict[str, Any]:
        """The start-up checks in bfloat16, with adapters that are not zero."""
        from peft import LoraConfig, get_peft_model

        from swiftrl.model.kernels import NO_HUB_KERNELS
        from swiftrl.packing.attention import has_varlen
        from swiftrl.packing.long_probe import LongProbe
        from swiftrl.packing.mode import ForwardMode
        from swiftrl.packing.parity_check import select_mode
        from swiftrl.rollout.sampler import Sampler

        base = auto_class(model).from_pretrained(self.folder / model, dtype=torch.bfloat16, **NO_HUB_KERNELS).to("cuda")
        get_peft_model(base, LoraConfig(r=LORA_RANK, target_modules=_adapted(model)))
        for name, weight in base.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weight, std=0.01)
        started = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            probe = LongProbe(base)
            wanted = ForwardMode(True, True, has_varlen(base.device, torch.bfloat16))
            mode, problem = select_mode(base, wanted, long_probe=probe)
            problem = problem or Sampler(base, None, mode).self_check()
            seconds, errors = time.perf_counter() - started, probe.errors(mode)
        figures = {"path": str(mode), "errors": errors, "rounding_noise": probe.noise, "check_s": round(seconds, 2)}
        return figures | ({"error": problem} if problem else {})

    def swiftrl(self, model: str, method: str) -> dict[str, Any]:
        """With no speed flag."""
        from swiftrl.commands.assemble import assemble
        from swiftrl.commands.train import prepare
        from swiftrl.options.parser import parse

        scale = self.scale
        words = f"""{"sft" if method == "sft" else f"rlhf --rlhf_type {method}"}
            --lora_rank {LORA_RANK} --lora_alpha {2 * LORA_RANK} --lora_dropout 0 --learning_rate 1e-5
            --max_steps {scale.steps} --per_device_train_batch_size {scale.batch}
            --gradient_accumulation_steps {scale.step_rows[method] // scale.batch}
            --dataset_shuffle false --train_dataloader_shuffle false
            --logging_steps 1 --save_strategy no --report_to none --write_report false""".split()
        if method == "grpo":
            words += f"""--num_generations {GROUP} --max_completion_length {scale.completion} --beta {GRPO_BETA}
                --temperature 1.0 --reward_funcs checksum""".split()
            words += ["--external_plugins", str(Path(__file__).with_name("reward.py"))]
        words += ["--model", str(self.folder / model), "--output_dir", str(self.folder / "runs")]
        options = parse([*words, "--dataset", str(write_rows(scale, model, method, self.folder))])
        run = assemble(*prepare(options))
        run.train()
        rows = read(run.folder.path / "logging.jsonl")
        steps = [row for row in rows if "step_time" in row]
        figures = self._figures(model, method, [row["step_time"] for row in steps], steps[0]["loss"]) | {
            "phases_s": {k[5:]: round(v, 3) for k, v in steps[-1].items() if k.startswith("time/") and v >= 0.0005},
            "planned_gib": rows[-1]["planned_memory"],
            "planned_step_s": run.forecast and run.forecast.given.seconds,
            "max_tokens_per_micro_batch": run.trainer.runner.max_tokens,
            "gradient_checkpointing": run.trainer.runner.checkpointing,
            "path": str(run.trainer.runner.mode),
        }
        return figures if run.trainer.runner.mode.share_prefix else figures | {"error": "it left the fast path"}

    def trl(self, model: str, method: str) -> dict[str, Any]:
        """Stock TRL, with its own defaults for speed and memory."""
        import trl
        from datasets import Dataset
        from peft import LoraConfig
        from run_trl import checksum, convert
        from transformers import TrainerCallback

        scale, ends = self.scale, []

        class Clock(TrainerCallback):
            def on_step_end(self, *args: Any, **kwargs: Any) -> None:
                torch.cuda.synchronize()
                ends.append(time.perf_counter())

        config = dict(
            output_dir=str(self.folder / "runs"), max_steps=scale.steps, per_device_train_batch_size=scale.batch,
            gradient_accumulation_steps=scale.step_rows[method] // scale.batch, learning_rate=1e-5, bf16=True,
            model_init_kwargs={"dtype": "bfloat16", "device_map": None}, train_sampling_strategy="sequential",
            logging_steps=1, save_strategy="no", report_to="none", disable_tqdm=True,
        )  # fmt: skip
        rows = read(write_rows(scale, model, method, self.folder))
        common = dict(
            model=str(self.folder / model),
            train_dataset=Dataset.from_list([convert(row, method) for row in rows]),
            peft_config=LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules=_adapted(model)),
            callbacks=[Clock()],
        )
        if method == "sft":
            trainer = trl.SFTTrainer(args=trl.SFTConfig(max_length=None, **config), **common)
        elif method == "dpo":
            trainer = trl.DPOTrainer(args=trl.DPOConfig(max_length=None, **config), **common)
        else:
            args = trl.GRPOConfig(
                num_generations=GROUP, max_completion_length=scale.completion, beta=GRPO_BETA, loss_type="grpo",
                temperature=1.0, shuffle_dataset=False, **config,
            )  # fmt: skip
            trainer = trl.GRPOTrainer(args=args, reward_funcs=checksum, **common)
        ends.append(time.perf_counter())
        trainer.train()
        seconds = [end - start for start, end in pairwise(ends)]
        return self._figures(model, method, seconds, trainer.state.log_history[0]["loss"])

    def _figures(self, model: str, method: str, seconds: list[float], first_loss: float) -> dict[str, Any]:
        (tokens, flops), step, rated = step_work(self.scale, model, method), fmean(seconds[1:]), _rated_tflops()
        return {
            "step_s": round(step, 4),
            "tokens_per_s": round(tokens / step),
            "mfu": rated and float(f"{flops / step / (rated * 1e12):.3g}"),
            "peak_gib": round(torch.cuda.max_memory_reserved() / GIB, 3),
            "allocated_gib": round(torch.cuda.max_memory_allocated() / GIB, 3),
            "first_loss": first_loss,
        }


def _adapted(model: str) -> str:
    return r".*language_model.*_proj" if is_vlm(model) else "all-linear"


def _rated_tflops() -> float | None:
    """Dense bfloat16, if the planner knows this GPU."""
    gpu = torch.cuda.get_device_properties()
    card = like(gpu.name, gpu.total_memory / GIB, gpu.major)
    return None if card.tflops == UNKNOWN.tflops and "A100" not in gpu.name else card.tflops


def serve(parts: Parts, results: int) -> None:
    with os.fdopen(results, "w", buffering=1) as stream:
        for line in sys.stdin:
            name, *arguments = json.loads(line)
            print(f"\n==== part {name} {' '.join(arguments)}", flush=True)
            if torch.cuda.is_available():
                torch.cuda.reset_peak_memory_stats()
            figures = getattr(parts, name)(*arguments)
            AcceleratorState._reset_state(reset_partial_state=True)
            gc.collect()
            torch.cuda.empty_cache()
            print(json.dumps([figures, torch.cuda.memory_allocated() < LEFT_OVER]), file=stream)


if __name__ == "__main__":
    size, folder, descriptor = sys.argv[1:]
    serve(Parts(TOY if size == "toy" else FULL, Path(folder)), int(descriptor))
