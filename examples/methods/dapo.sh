#!/usr/bin/env bash
# The demo with DAPO's token-level loss, higher clip and dynamic sampling.
# Hardware: a CPU.
#   bash examples/methods/dapo.sh [--flag value ...]
set -euo pipefail

bash "$(dirname "$0")/../demo/train.sh" \
    --loss_type dapo \
    --epsilon_high 0.28 \
    --dynamic_sample true \
    --overlong_filter true \
    --output_dir output/dapo \
    "$@"
