#!/usr/bin/env bash
# GRPO on GSM8K (Cobbe et al., 2021), in which the model may call a calculator.
# Hardware: one GPU.
#   bash examples/agents/calculator.sh [--flag value ...]
set -euo pipefail
here=$(dirname "$0")

exec swiftrl rlhf --rlhf_type grpo \
    --model Qwen/Qwen2.5-1.5B-Instruct \
    --dataset openai/gsm8k:main \
    --split_dataset_ratio 0.02 \
    --system "Use the calculator for all arithmetic. End with '#### ' and the number." \
    --tools "$here/calculator.py:calculator" \
    --max_turns 6 \
    --max_completion_length 256 \
    --external_plugins "$here/../../plugins/gsm8k.py" \
    --reward_funcs gsm8k_accuracy \
    --per_device_train_batch_size 64 \
    --learning_rate 1e-5 \
    --log_completions true \
    --output_dir output/calculator \
    "$@"
