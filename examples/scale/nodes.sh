#!/usr/bin/env bash
# Full SFT of a 7B model under ZeRO-3, which gathers weights within a node. --output_dir must be on a shared disk.
# Hardware: two nodes of eight GPUs, and the `deepspeed` extra.
#   On each node: NODE_RANK=0|1 MASTER_ADDR=FIRST_NODE bash examples/scale/nodes.sh [--flag value ...]
set -euo pipefail
export NNODES=${NNODES:-2} NPROC_PER_NODE=${NPROC_PER_NODE:-8}

exec swiftrl sft \
    --model Qwen/Qwen2.5-7B-Instruct \
    --dataset "${TRAIN:-trl-lib/Capybara}" \
    --tuner_type full \
    --deepspeed zero3 \
    --zero_hpz_partition_size "$NPROC_PER_NODE" \
    --max_length 4096 \
    --per_device_train_batch_size 2 \
    --gradient_accumulation_steps 4 \
    --num_train_epochs 1 \
    --output_dir output/nodes \
    "$@"
