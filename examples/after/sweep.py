"""Try two learning rates from Python, and score the better, on a CPU: `python examples/after/sweep.py [MODEL]`."""

import sys
from pathlib import Path

import swiftrl

DATA = Path(__file__).parent.parent / "demo"
model = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"

runs = [
    swiftrl.run(
        "sft", model=model, dataset=DATA / "train.jsonl", val_dataset=DATA / "val.jsonl", learning_rate=rate,
        max_steps=8, output_dir="output/sweep",
    )
    for rate in (1e-4, 1e-3)
]  # fmt: skip
best = min(runs, key=lambda run: run.metrics["eval_loss"])
scored = swiftrl.run("infer", adapters=best.checkpoint, load_data_args=True, metric="acc", max_new_tokens=12)
print(f"{best.checkpoint} answers {scored.metrics['acc']:.0%} of the held-out rows exactly.")
print("To compare them: swiftrl report", *(run.folder for run in runs))
