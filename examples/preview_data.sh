#!/usr/bin/env bash
# bash examples/preview_data.sh [--flag value ...]
# Show the format of a CSV file, its rows' lengths, and the tokens that sft would learn.
set -euo pipefail

swiftrl data \
    --dataset "$(dirname "$0")/configs/capitals.csv" \
    --model HuggingFaceTB/SmolLM2-135M-Instruct \
    "$@"
