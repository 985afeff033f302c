#!/usr/bin/env bash
# Fine-tune on a mix of two data sets, and follow each one's loss and exact answers, in training and held out.
# Hardware: a CPU.
#   bash examples/mixed.sh [--flag value ...]
set -euo pipefail
examples=$(dirname "$0")

swiftrl sft \
    --model HuggingFaceTB/SmolLM2-135M-Instruct \
    --dataset "$examples/demo/train.jsonl#80" "$examples/configs/capitals.csv" \
    --interleave_prob 0.8 0.2 \
    --stopping_strategy all_exhausted \
    --split_dataset_ratio 0.25 \
    --enable_channel_loss true \
    --predict_with_generate true \
    --metric acc \
    --max_new_tokens 12 \
    --learning_rate 5e-4 \
    --save_strategy epoch \
    --eval_on_start true \
    --output_dir output/mixed \
    "$@"
