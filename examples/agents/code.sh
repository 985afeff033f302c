#!/usr/bin/env bash
# GRPO on Python tasks. The model may run each row's unit tests, and its last reply must pass them. It needs bubblewrap.
# Hardware: one GPU.
#   bash examples/agents/code.sh [--dataset YOUR_TASKS.jsonl ...]
set -euo pipefail

exec swiftrl rlhf --rlhf_type grpo \
    --model Qwen/Qwen2.5-1.5B-Instruct \
    --dataset "$(dirname "$0")/code.jsonl" \
    --system "Check your code with python_tests. Then reply with the final code in a Python code block." \
    --tools python_tests \
    --reward_funcs python_tests \
    --max_turns 4 \
    --max_completion_length 384 \
    --per_device_train_batch_size 32 \
    --learning_rate 1e-5 \
    --log_completions true \
    --output_dir output/code \
    "$@"
