#!/usr/bin/env bash
# The demo with GSPO, which clips whole completions. Clipping begins with a rollout's second step.
# Hardware: a CPU.
#   bash examples/methods/gspo.sh [--flag value ...]
set -euo pipefail

bash "$(dirname "$0")/../demo/train.sh" \
    --importance_sampling_level sequence \
    --epsilon 0.0003 \
    --epsilon_high 0.0004 \
    --steps_per_generation 2 \
    --output_dir output/gspo \
    "$@"
