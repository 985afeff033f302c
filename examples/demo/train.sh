#!/usr/bin/env bash
# GRPO with the built-in sampler teaches a 135M model to answer a question about a note with just the fact asked for.
# Hardware: a CPU.
#   make demo
#   bash examples/demo/train.sh [--flag value ...]
set -euo pipefail
root=$(dirname "$0")/../..

# The system prompt avoids the word "answer". With it, the model may settle on "Answer: X", which scores 0.67.
exec swiftrl rlhf --rlhf_type grpo \
    --model HuggingFaceTB/SmolLM2-135M-Instruct \
    --torch_dtype float32 \
    --dataset "$root/examples/demo/train.jsonl" \
    --val_dataset "$root/examples/demo/val.jsonl" \
    --system "Reply with one word only." \
    --external_plugins "$root/plugins/short_answer.py" \
    --reward_funcs short_answer \
    --num_generations 8 \
    --per_device_train_batch_size 32 \
    --max_completion_length 12 \
    --beta 0 \
    --lora_rank 16 \
    --learning_rate 3e-4 \
    --max_steps 80 \
    --eval_on_start true \
    --num_generations_eval 2 \
    --per_device_eval_batch_size 40 \
    --log_completions true \
    --output_dir output/demo \
    "$@"
