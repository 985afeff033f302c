#!/usr/bin/env bash
# Run GSM8K on a checkpoint through EvalScope, which downloads it. CHECKPOINT is an adapter; by default, the demo's.
# Hardware: one GPU, or a CPU and patience. It needs `pipx install evalscope`.
#   [CHECKPOINT=FOLDER] bash examples/after/eval.sh [--flag value ...]
set -euo pipefail
checkpoint=${CHECKPOINT:-$(ls -dt output/demo/v*/last-checkpoint | sed -n 1p)}

swiftrl eval --adapters "$checkpoint" --eval_dataset gsm8k --eval_limit 100 --max_new_tokens 512 "$@"
