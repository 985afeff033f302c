#!/usr/bin/env bash
# LoRA tuning at full speed with no speed flag. The `Batching` line says which micro-batches the free memory allowed.
# Hardware: a CPU.
#   bash examples/fast.sh [--flag value ...]    # compare with --tuned_layers false --padding_free false
set -euo pipefail
data=$(dirname "$0")/demo

swiftrl sft \
    --model HuggingFaceTB/SmolLM2-135M-Instruct \
    --dataset "$data/train.jsonl" \
    --system "You answer questions about a note. Read the note, find the value that is asked for, and give it alone." \
    --max_steps 20 \
    --learning_rate 3e-4 \
    --output_dir output/fast \
    "$@"
