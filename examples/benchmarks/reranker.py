"""Time a reranker's step in swiftrl and in ms-swift: a query and instruction of 300 tokens, and 8 documents of 100.

    python reranker.py DIR --swiftrl VENV --ms-swift VENV [--repeats 3]

Run it in swiftrl's environment, on an idle machine. Both tools get the same model, rows and flags.
"""

import argparse
import json
import random
from pathlib import Path
from statistics import median

from huggingface_hub import snapshot_download
from measure import HAS_GPU, measure
from transformers import AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INSTRUCTION, QUERY, DOCUMENT, DOCUMENTS = 100, 200, 100, 8
STEPS, QUERIES_A_STEP = 3, 2
FLAGS = f"""sft --task_type reranker --loss_type listwise_reranker --tuner_type lora --lora_rank 16 --lora_dropout 0
    --torch_dtype float32 --fp16 false --bf16 false --max_steps {STEPS} --gradient_accumulation_steps {QUERIES_A_STEP}
    --gradient_checkpointing false --logging_steps 1 --save_strategy no --report_to none --dataloader_num_workers 0"""


def write_rows(path: Path, model: str) -> None:
    """Each word is one token."""
    vocabulary, rng = AutoTokenizer.from_pretrained(model).get_vocab(), random.Random(0)
    words = sorted(
        token[1:] for token in vocabulary if token.startswith("Ġ") and token[1:].isascii() and token[1:].isalpha()
    )

    def turn(role: str, tokens: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(rng.choices(words, k=tokens))}

    rows = [
        {
            "messages": [turn("system", INSTRUCTION), turn("user", QUERY)],
            "positive_messages": [[turn("assistant", DOCUMENT)]],
            "negative_messages": [[turn("assistant", DOCUMENT)] for _ in range(DOCUMENTS - 1)],
        }
        for _ in range(STEPS * QUERIES_A_STEP)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--swiftrl", type=Path, required=True)
    parser.add_argument("--ms-swift", type=Path, required=True)
    parser.add_argument("--repeats", type=int, default=1)
    options, model = parser.parse_args(), snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    options.folder.mkdir(parents=True, exist_ok=True)
    write_rows(data := options.folder / "reranker.jsonl", model)
    words = [*FLAGS.split(), "--model", model, "--dataset", str(data), "--use_cpu", str(not HAS_GPU)]
    commands = {
        "swiftrl": [str(options.swiftrl / "bin/swiftrl"), *words],
        "ms-swift": [str(options.ms_swift / "bin/swift"), *words, "--model_type", "llama", "--template", "chatml"],
    }
    for tool, command in commands.items():
        log = options.folder / f"reranker-{tool}.log"
        runs = [measure(command, log) for _ in range(options.repeats)]
        if not all(runs):
            raise SystemExit(f"{tool} failed; see {log}")
        seconds = [run.step_s for run in runs]
        spread = f"{median(seconds):.1f} s a step ({min(seconds):.1f} to {max(seconds):.1f})"
        print(f"{tool:<9} {spread}, peak {median(run.peak_gib for run in runs):.1f} GiB")
