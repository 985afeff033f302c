#!/usr/bin/env bash
# GRPO on groups of 16 where memory is short. A group takes several micro-batches, which share one pass over its prompt,
# and the sampler decodes 12 completions at a time. Without the last two flags, a run chooses both from the free memory.
# Hardware: a CPU.
#   bash examples/scale/large_groups.sh [--flag value ...]
set -euo pipefail
root=$(dirname "$0")/../..

exec swiftrl rlhf --rlhf_type grpo \
    --model HuggingFaceTB/SmolLM2-135M-Instruct \
    --torch_dtype float32 \
    --dataset "$root/examples/demo/train.jsonl" \
    --system "Reply with one word only." \
    --external_plugins "$root/plugins/short_answer.py" \
    --reward_funcs short_answer \
    --num_generations 16 \
    --gradient_accumulation_steps 32 \
    --max_completion_length 24 \
    --learning_rate 3e-4 \
    --max_steps 10 \
    --output_dir output/large_groups \
    --max_tokens_per_micro_batch 160 \
    --sampler_max_num_seqs 12 \
    "$@"
