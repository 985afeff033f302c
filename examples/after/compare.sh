#!/usr/bin/env bash
# Compare a checkpoint with its base, row by row. CHECKPOINT is an adapter; by default, the demo's.
# Hardware: a CPU.
#   [CHECKPOINT=FOLDER] bash examples/after/compare.sh [--flag value ...]
set -euo pipefail
checkpoint=${CHECKPOINT:-$(ls -dt output/demo/v*/last-checkpoint | sed -n 1p)}
root=$(dirname "$0")/../..

swiftrl compare --adapters "$checkpoint" ${BASE:+--model "$BASE"} \
    --val_dataset "$root/examples/demo/val.jsonl" \
    --external_plugins "$root/plugins/short_answer.py" \
    --reward_funcs short_answer \
    --num_generations 4 \
    --max_new_tokens 12 \
    "$@"
