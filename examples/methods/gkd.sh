#!/usr/bin/env bash
# A 135M student learns a 360M teacher's distribution, half of the time on its own samples.
# Hardware: a CPU.
#   bash examples/methods/gkd.sh [--flag value ...]
set -euo pipefail
data=$(dirname "$0")/../demo

swiftrl rlhf --rlhf_type gkd \
    --model HuggingFaceTB/SmolLM2-135M-Instruct \
    --teacher_model HuggingFaceTB/SmolLM2-360M-Instruct \
    --dataset "$data/train.jsonl" \
    --val_dataset "$data/val.jsonl" \
    --lmbda 0.5 \
    --max_completion_length 24 \
    --per_device_train_batch_size 8 \
    --per_device_eval_batch_size 20 \
    --num_train_epochs 1 \
    --learning_rate 3e-4 \
    --eval_on_start true \
    --output_dir output/gkd \
    "$@"
