#!/usr/bin/env bash
# Supervised LoRA tuning on the demo's questions and answers.
# Hardware: a CPU.
#   bash examples/sft.sh [--flag value ...]
set -euo pipefail
data=$(dirname "$0")/demo

swiftrl sft \
    --model HuggingFaceTB/SmolLM2-135M-Instruct \
    --dataset "$data/train.jsonl" \
    --val_dataset "$data/val.jsonl" \
    --tuner_type lora \
    --per_device_train_batch_size 8 \
    --per_device_eval_batch_size 20 \
    --num_train_epochs 1 \
    --learning_rate 3e-4 \
    --eval_on_start true \
    --output_dir output/sft \
    "$@"
