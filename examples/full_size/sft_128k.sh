#!/usr/bin/env bash
# Full SFT of a 7B model on rows of up to 131,072 tokens. Four GPUs share each row, and YaRN extends the context.
# Hardware: eight 80 GB GPUs.
#   [TRAIN=long.jsonl] bash examples/full_size/sft_128k.sh [--flag value ...]
set -euo pipefail

NPROC_PER_NODE=${NPROC_PER_NODE:-8} swiftrl sft \
    --model Qwen/Qwen2.5-7B-Instruct \
    --dataset "${TRAIN:-Yukang/LongAlpaca-12k}" \
    --tuner_type full \
    --rope_scaling yarn \
    --max_model_len 131072 \
    --max_length 131072 \
    --sequence_parallel_size 4 \
    --fsdp fsdp2 \
    --gradient_accumulation_steps 8 \
    --num_train_epochs 1 \
    --warmup_ratio 0.05 \
    --output_dir output/sft_128k \
    "$@"
