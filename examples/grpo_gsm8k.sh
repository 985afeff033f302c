#!/usr/bin/env bash
# GRPO on GSM8K (Cobbe et al., 2021) from the hub.
# Hardware: one GPU.
#   bash examples/grpo_gsm8k.sh [--flag value ...]
set -euo pipefail

swiftrl rlhf --rlhf_type grpo \
    --model Qwen/Qwen2.5-1.5B-Instruct \
    --dataset openai/gsm8k:main \
    --split_dataset_ratio 0.02 \
    --system "Solve the problem step by step. End with '#### ' and the number." \
    --external_plugins "$(dirname "$0")/../plugins/gsm8k.py" \
    --reward_funcs gsm8k_accuracy gsm8k_format \
    --reward_weights 1 0.1 \
    --num_generations 8 \
    --per_device_train_batch_size 8 \
    --gradient_accumulation_steps 8 \
    --max_completion_length 384 \
    --learning_rate 1e-5 \
    --num_train_epochs 1 \
    --log_completions true \
    --output_dir output/gsm8k \
    "$@"
