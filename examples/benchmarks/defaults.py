"""A step with no speed flag, against the same step with hand-picked micro-batches and checkpointing.

    python defaults.py DIR [--only METHOD ...] [-- FLAGS ...]

DIR is the folder that workloads.py wrote. Run it in swiftrl's environment, on an idle machine.
"""

import argparse
import sys
from pathlib import Path

from measure import measure
from workloads import TEXT_MODEL

REWARD = Path(__file__).resolve().with_name("reward.py")
COMMANDS = {
    "sft": "sft --max_length 1024",
    "dpo": "rlhf --rlhf_type dpo --max_length 1024",
    "grpo": f"rlhf --rlhf_type grpo --max_length 1024 --max_completion_length 64 --external_plugins {REWARD} "
    "--reward_funcs checksum",
}
BY_HAND = "--gradient_checkpointing false --max_tokens_per_micro_batch"
SETTINGS = {
    "No flag": "",
    **{f"{tokens:,} tokens": f"{BY_HAND} {tokens}" for tokens in (512, 2048, 8192)},
    "Row by row, checkpointed": "--gradient_checkpointing true --max_tokens_per_micro_batch 1",
}
QUIET = "--max_steps 2 --logging_steps 1 --save_strategy no --report_to none --write_report false"

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda path: Path(path).resolve())
    parser.add_argument("--only", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("flags", nargs="*", help="for every run")
    options = parser.parse_intermixed_args()
    print(f"| Seconds a step (peak GiB) | {' | '.join(SETTINGS)} |\n{'|---' * (len(SETTINGS) + 1)}|")
    for method in options.only:
        cells = []
        for index, flags in enumerate(SETTINGS.values()):
            words = f"{COMMANDS[method]} --model {TEXT_MODEL} {QUIET} {flags}".split() + options.flags
            words += ["--dataset", str(options.folder / f"gsm8k-{method}.jsonl")]
            log = options.folder / f"defaults-{method}-{index}.log"
            figures = measure([sys.executable, "-m", "swiftrl", *words], log)
            cells.append(f"{figures.step_s:.1f} ({figures.peak_gib:.1f})" if figures else f"failed: {log}")
        print(f"| {method.upper()} | {' | '.join(cells)} |", flush=True)
