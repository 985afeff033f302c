#!/usr/bin/env bash
# GRPO in an environment: a 135M model learns to name the open door in three rooms in a row.
# Hardware: a CPU.
#   bash examples/agents/signs.sh [--flag value ...]
# docs/agents.md shows how to score the checkpoint with and without the signs.
set -euo pipefail
here=$(dirname "$0")
python "$here/signs_data.py" output/signs-data

exec swiftrl rlhf --rlhf_type grpo \
    --model HuggingFaceTB/SmolLM2-135M-Instruct \
    --torch_dtype float32 \
    --dataset output/signs-data/train.jsonl \
    --val_dataset output/signs-data/val.jsonl \
    --external_plugins "$here/signs.py" \
    --gym_env signs \
    --max_turns 3 \
    --max_completion_length 6 \
    --num_generations 8 \
    --per_device_train_batch_size 48 \
    --beta 0 \
    --lora_rank 16 \
    --learning_rate 3e-4 \
    --max_steps 40 \
    --eval_on_start true \
    --num_generations_eval 1 \
    --per_device_eval_batch_size 100 \
    --log_completions true \
    --output_dir output/signs \
    "$@"
