#!/usr/bin/env bash
# Continued pre-training of every weight, on the demo's rows as plain text.
# Hardware: a CPU.
#   bash examples/pt.sh [--flag value ...]
set -euo pipefail

swiftrl pt \
    --model HuggingFaceTB/SmolLM2-135M-Instruct \
    --dataset "$(dirname "$0")/demo/train.jsonl" \
    --split_dataset_ratio 0.1 \
    --tuner_type full \
    --torch_dtype float32 \
    --per_device_train_batch_size 16 \
    --num_train_epochs 1 \
    --eval_on_start true \
    --save_only_model true \
    --output_dir output/pt \
    "$@"
