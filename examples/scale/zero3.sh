#!/usr/bin/env bash
# bash examples/scale/zero3.sh [--flag value ...]
# Full DPO with the policy, the reference and the optimizer sharded over two GPUs, or two CPU ranks. It needs the
# `deepspeed` extra. For several nodes, also set NNODES, NODE_RANK and MASTER_ADDR on each.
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
