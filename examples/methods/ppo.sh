#!/usr/bin/env bash
# PPO on the demo's task: one completion a prompt, and a critic that shares the policy's base.
# Hardware: a CPU.
#   bash examples/methods/ppo.sh [--flag value ...]
set -euo pipefail
root=$(dirname "$0")/../..

swiftrl rlhf --rlhf_type ppo \
    --model HuggingFaceTB/SmolLM2-135M-Instruct \
    --torch_dtype float32 \
    --dataset "$root/examples/demo/train.jsonl" \
    --val_dataset "$root/examples/demo/val.jsonl" \
    --system "Answer in one word." \
    --external_plugins "$root/plugins/short_answer.py" \
    --reward_funcs short_answer \
    --per_device_train_batch_size 16 \
    --per_device_eval_batch_size 30 \
    --max_completion_length 12 \
    --num_ppo_epochs 1 \
    --learning_rate 2e-4 \
    --critic_learning_rate 5e-4 \
    --max_steps 40 \
    --gradient_checkpointing false \
    --eval_on_start true \
    --output_dir output/ppo \
    "$@"
