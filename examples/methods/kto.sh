#!/usr/bin/env bash
# KTO on single responses that are labelled true or false.
# Hardware: a CPU.
#   bash examples/methods/kto.sh [--flag value ...]
set -euo pipefail

swiftrl rlhf --rlhf_type kto \
    --model HuggingFaceTB/SmolLM2-135M-Instruct \
    --dataset "$(dirname "$0")/labelled.jsonl" \
    --split_dataset_ratio 0.2 \
    --per_device_train_batch_size 8 \
    --per_device_eval_batch_size 12 \
    --learning_rate 3e-4 \
    --eval_on_start true \
    --output_dir output/kto \
    "$@"
