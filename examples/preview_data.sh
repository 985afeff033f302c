#!/usr/bin/env bash
# Show the format of a CSV file, its rows' lengths, and the tokens that sft would learn.
# Hardware: a CPU.
#   bash examples/preview_data.sh [--flag value ...]
set -euo pipefail

swiftrl data \
    --dataset "$(dirname "$0")/configs/capitals.csv" \
    --model HuggingFaceTB/SmolLM2-135M-Instruct \
    "$@"
