#!/usr/bin/env bash
# Fine-tune on the files that a pattern matches, and log to TensorBoard, wandb and swanlab without a network.
# It needs `pip install wandb swanlab`.
# Hardware: a CPU.
#   bash examples/tracked.sh [--flag value ...]
set -euo pipefail

WANDB_MODE=offline swiftrl sft \
    --model HuggingFaceTB/SmolLM2-135M-Instruct \
    --dataset "$(dirname "$0")/configs/*.csv" \
    --report_to tensorboard wandb swanlab \
    --swanlab_mode offline \
    --logging_steps 1 \
    --output_dir output/tracked \
    "$@"
