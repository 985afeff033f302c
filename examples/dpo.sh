#!/usr/bin/env bash
# DPO on the demo's rows, which prefer the fact asked for to another one. With --adapters it continues an SFT run.
# Hardware: a CPU.
#   bash examples/dpo.sh [--adapters output/sft/v0-*/last-checkpoint] [--flag value ...]
set -euo pipefail
data=$(dirname "$0")/demo

swiftrl rlhf --rlhf_type dpo \
    --model HuggingFaceTB/SmolLM2-135M-Instruct \
    --dataset "$data/train.jsonl" \
    --val_dataset "$data/val.jsonl" \
    --per_device_train_batch_size 8 \
    --per_device_eval_batch_size 20 \
    --num_train_epochs 1 \
    --learning_rate 3e-4 \
    --eval_on_start true \
    --output_dir output/dpo \
    "$@"
