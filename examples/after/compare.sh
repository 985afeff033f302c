#!/usr/bin/env bash
# Score a model before and after training. CHECKPOINT is an adapter; by default, the demo's.
# Hardware: a CPU.
#   [CHECKPOINT=FOLDER] bash examples/after/compare.sh [--flag value ...]
set -euo pipefail
checkpoint=${CHECKPOINT:-$(ls -dt output/demo/v*/last-checkpoint | sed -n 1p)}
root=$(dirname "$0")/../..
scored=(
    --val_dataset "$root/examples/demo/val.jsonl" --system "Reply with one word only." --max_new_tokens 12
    --external_plugins "$root/plugins/short_answer.py" --reward_funcs short_answer --num_generations 4
)

swiftrl infer --model "${BASE:-HuggingFaceTB/SmolLM2-135M-Instruct}" "${scored[@]}" "$@"
swiftrl infer --adapters "$checkpoint" "${scored[@]}" "$@"
