#!/usr/bin/env bash
# The demo with REAL, which classifies completions as better or worse than their group. A micro-batch is a group.
# Hardware: a CPU.
#   bash examples/methods/real.sh [--flag value ...]
set -euo pipefail

bash "$(dirname "$0")/../demo/train.sh" \
    --loss_type real \
    --real_tau 0.5 \
    --output_dir output/real \
    "$@"
