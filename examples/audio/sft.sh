#!/usr/bin/env bash
# SFT on audio: counting beeps. Only the thinker of the Omni model is loaded, and its audio tower gets adapters too.
# Hardware: one GPU with 24 GB.
#   bash examples/audio/sft.sh [--flag value ...]
set -euo pipefail
python "$(dirname "$0")/make_data.py" output/beeps

swiftrl sft \
    --model Qwen/Qwen2.5-Omni-3B \
    --dataset output/beeps/beeps.jsonl \
    --split_dataset_ratio 0.1 \
    --freeze_vit false \
    --output_dir output/audio \
    "$@"
