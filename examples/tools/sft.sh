#!/usr/bin/env bash
# SFT on tool calls. The model's chat template writes the tools and the calls; a tool's result is read, and not learnt.
# Hardware: a CPU.
#   bash examples/tools/sft.sh [--flag value ...]
set -euo pipefail
here=$(dirname "$0")
python "$here/make_data.py" output/tools.jsonl

swiftrl sft \
    --model Qwen/Qwen2.5-0.5B-Instruct \
    --dataset output/tools.jsonl \
    --split_dataset_ratio 0.1 \
    --gradient_accumulation_steps 4 \
    --num_train_epochs 1 \
    --eval_on_start true \
    --output_dir output/tools \
    "$@"
