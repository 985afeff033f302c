#!/usr/bin/env bash
# The same as sft.sh, but every weight trains.
# Hardware: a CPU.
#   bash examples/sft_full.sh [--flag value ...]
set -euo pipefail

bash "$(dirname "$0")/sft.sh" \
    --tuner_type full \
    --learning_rate 5e-5 \
    --save_only_model true \
    --output_dir output/sft_full \
    "$@"
