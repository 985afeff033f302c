#!/usr/bin/env bash
# GRPO on Qwen3.5, a hybrid of gated delta nets and attention. Each prompt goes through both kinds of layer once.
# Hardware: one GPU, after `pip install '.[hybrid]'` for flash-linear-attention's kernels.
#   bash examples/hybrid.sh [--flag value ...]
set -euo pipefail

swiftrl rlhf --rlhf_type grpo \
    --model Qwen/Qwen3.5-2B \
    --dataset openai/gsm8k:main \
    --system "Solve the problem step by step. End with '#### ' and the number." \
    --external_plugins "$(dirname "$0")/../plugins/gsm8k.py" \
    --reward_funcs gsm8k_accuracy \
    --max_completion_length 384 \
    --learning_rate 1e-5 \
    --num_train_epochs 1 \
    --output_dir output/hybrid \
    "$@"
