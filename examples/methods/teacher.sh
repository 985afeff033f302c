#!/usr/bin/env bash
# On-policy distillation: GRPO with one completion a prompt and no reward, where a 360M teacher grades each token.
# Hardware: a CPU.
#   bash examples/methods/teacher.sh [--flag value ...]
set -euo pipefail
data=$(dirname "$0")/../demo

swiftrl rlhf --rlhf_type grpo \
    --model HuggingFaceTB/SmolLM2-135M-Instruct \
    --teacher_model HuggingFaceTB/SmolLM2-360M-Instruct \
    --dataset "$data/train.jsonl" \
    --val_dataset "$data/val.jsonl" \
    --num_generations 1 \
    --beta 0 \
    --max_completion_length 16 \
    --per_device_train_batch_size 16 \
    --per_device_eval_batch_size 30 \
    --num_train_epochs 1 \
    --learning_rate 3e-4 \
    --eval_on_start true \
    --output_dir output/teacher \
    "$@"
