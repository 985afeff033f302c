#!/usr/bin/env bash
# The demo with FIPO, which weights a token by what happens to those after it. That begins with a rollout's second step.
# Hardware: a CPU.
#   bash examples/methods/fipo.sh [--flag value ...]
set -euo pipefail

bash "$(dirname "$0")/../demo/train.sh" \
    --loss_type fipo \
    --epsilon_high 0.28 \
    --steps_per_generation 2 \
    --output_dir output/fipo \
    "$@"
