#!/usr/bin/env bash
# Fine-tune on rows beyond the model's context of 8,192 tokens, which YaRN extends. DATA is a file of such rows.
# Hardware: a CPU for the default data; one GPU for long rows.
#   [DATA=FILE] bash examples/long_context.sh [--flag value ...]
set -euo pipefail

swiftrl sft \
    --model HuggingFaceTB/SmolLM2-135M-Instruct \
    --rope_scaling yarn \
    --max_model_len 32768 \
    --dataset "${DATA:-$(dirname "$0")/demo/train.jsonl}" \
    --num_train_epochs 1 \
    --output_dir output/long_context \
    "$@"
