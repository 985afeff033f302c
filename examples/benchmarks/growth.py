"""Pairs of swiftrl runs that differ in one thing, and how time, memory and arithmetic change between them.

    python growth.py DIR [--only WORD ...]

DIR is the folder that workloads.py wrote. Run it in swiftrl's environment, on an idle machine.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from limit import needed_flops
from measure import Figures, measure
from workloads import WORKLOADS, Workload

SFT, SHORT = (replace(WORKLOADS[name], steps=1) for name in ("sft", "grpo-short"))
SMALL = replace(SHORT, accumulate=1, generations=4, completion=32)
FULL, NO_KL = "--tuner_type full", "--beta 0 --dataset_shuffle false --train_dataloader_shuffle false"
PAIRS = {  # two runs, each a workload and further flags
    "SFT: full tuning, then LoRA": ((SFT, FULL), (SFT, "")),
    "GRPO: full tuning, then LoRA": ((replace(SHORT, completion=48), FULL), (replace(SHORT, completion=48), "")),
    "GRPO, `--beta 0`: no zero-variance groups, then half": ((SHORT, NO_KL), (replace(SHORT, data="half-dead"), NO_KL)),
    "SFT: 8 rows a step, then 80": (
        (replace(SFT, data="many-rows"), ""),
        (replace(SFT, data="many-rows", accumulate=10), ""),
    ),
    "GRPO: a group of 4, then of 40": ((SMALL, ""), (replace(SMALL, generations=40, accumulate=10), "")),
    "GRPO: prompts to 380 tokens, then to 3,800": (
        (replace(SMALL, data="prompt-380"), ""),
        (replace(SMALL, data="prompt-3800"), ""),
    ),
    "GRPO: 2 turns, then 20": (
        (replace(SMALL, completion=8, turns=2), ""),
        (replace(SMALL, completion=8, turns=20), ""),
    ),
}


def run(load: Workload, flags: str, folder: Path) -> tuple[Figures, float]:
    log = folder / "growth.log"
    figures = measure([sys.executable, "-m", "swiftrl", *load.words(folder), *flags.split()], log)
    if figures is None:
        sys.exit(f"A run failed. Its output is in {log}.")
    return figures, needed_flops(load, folder, figures.completion_tokens)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda path: Path(path).resolve())
    parser.add_argument("--only", nargs="+", default=[""], help="pairs whose names hold one of these")
    options = parser.parse_args()
    print(f"| Pair | Seconds a step | Of that, training | Peak GiB | FLOPs |\n{'|---' * 5}|")
    for name, pair in PAIRS.items():
        if any(word in name for word in options.only):
            (first, before), (second, after) = (run(load, flags, options.folder) for load, flags in pair)
            values = [(getattr(first, field), getattr(second, field)) for field in ("step_s", "passes_s", "peak_gib")]
            cells = [f"{one:.1f}, {other:.1f} ({other / one:.2f}x)" for one, other in values]
            # The count knows neither of full tuning nor of zero-variance groups.
            cells.append("-" if any(flags for _, flags in pair) else f"{after / before:.1f}x")
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
