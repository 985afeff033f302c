#!/usr/bin/env bash
# QLoRA with rank-stabilised adapters, on rows packed to 512 tokens.
# Hardware: a CPU or a GPU, and the `quant` extra.
#   bash examples/qlora_packed.sh [--flag value ...]
set -euo pipefail

swiftrl sft \
    --model HuggingFaceTB/SmolLM2-135M-Instruct \
    --dataset "$(dirname "$0")/demo/train.jsonl#100" \
    --quant_method bnb \
    --quant_bits 4 \
    --use_rslora true \
    --packing true \
    --max_length 512 \
    --gradient_accumulation_steps 1 \
    --num_train_epochs 1 \
    --output_dir output/qlora \
    "$@"
