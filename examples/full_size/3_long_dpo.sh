#!/usr/bin/env bash
# Full DPO of a 0.5B model on prompts of up to 4,096 tokens. It builds no full logits, so nothing has to be offloaded.
# Hardware: eight 16 GB GPUs, and the `deepspeed` extra.
#   [TRAIN=pairs.jsonl] bash examples/full_size/3_long_dpo.sh [--flag value ...]
set -euo pipefail

NPROC_PER_NODE=${NPROC_PER_NODE:-8} swiftrl rlhf --rlhf_type dpo \
    --model Qwen/Qwen2.5-0.5B-Instruct \
    --dataset "${TRAIN:-trl-lib/ultrafeedback_binarized#9800}" \
    --tuner_type full \
    --deepspeed zero1 \
    --max_length 4096 \
    --gradient_accumulation_steps 1 \
    --learning_rate 5e-6 \
    --warmup_ratio 0.1 \
    --save_only_model true \
    --output_dir output/long_dpo \
    "$@"
