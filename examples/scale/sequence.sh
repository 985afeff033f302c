#!/usr/bin/env bash
# Split each packed row over three ranks, which divide this model's nine heads, and shard the weights with FSDP2.
# Hardware: three GPUs, or three CPU processes.
#   [DATA=long_rows.jsonl] bash examples/scale/sequence.sh [--flag value ...]
set -euo pipefail

NPROC_PER_NODE=${NPROC_PER_NODE:-3} swiftrl sft \
    --model HuggingFaceTB/SmolLM2-135M-Instruct \
    --dataset "${DATA:-$(dirname "$0")/../demo/train.jsonl}" \
    --sequence_parallel_size 3 \
    --fsdp fsdp2 \
    --gradient_accumulation_steps 16 \
    --num_train_epochs 1 \
    --output_dir output/sequence \
    "$@"
