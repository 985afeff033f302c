#!/usr/bin/env bash
# Full DPO with the policy, the reference and the optimizer sharded over two ranks.
# Hardware: two GPUs or two CPU cores, and the `deepspeed` extra.
#   bash examples/scale/zero3.sh [--flag value ...]
set -euo pipefail
data=$(dirname "$0")/../demo

NPROC_PER_NODE=${NPROC_PER_NODE:-2} swiftrl rlhf --rlhf_type dpo \
    --model HuggingFaceTB/SmolLM2-135M-Instruct \
    --dataset "$data/train.jsonl" \
    --val_dataset "$data/val.jsonl" \
    --tuner_type full \
    --deepspeed zero3 \
    --per_device_train_batch_size 8 \
    --per_device_eval_batch_size 30 \
    --num_train_epochs 1 \
    --save_only_model true \
    --output_dir output/zero3 \
    "$@"
