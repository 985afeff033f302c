#!/usr/bin/env bash
# CHORD: GRPO with an SFT loss mixed in, whose weight falls as training goes on.
# Hardware: a CPU.
#   bash examples/methods/chord.sh [--flag value ...]
set -euo pipefail
here=$(dirname "$0")

bash "$here/../demo/train.sh" --chord_sft_dataset "$here/../demo/train.jsonl" --chord_mu_decay_steps 20 \
    --output_dir output/chord "$@"
