#!/usr/bin/env bash
# Full tuning with the layout left to swiftrl. The global batch is 16.
# Hardware: a CPU, or every visible GPU.
#   bash examples/plan/auto.sh [--flag value ...]
set -euo pipefail
gpus=$(python -c 'import torch; print(max(1, torch.cuda.device_count()))')

NPROC_PER_NODE=${NPROC_PER_NODE:-$gpus} swiftrl sft \
    --model HuggingFaceTB/SmolLM2-135M-Instruct \
    --dataset "$(dirname "$0")/../demo/train.jsonl" \
    --tuner_type full \
    --num_train_epochs 1 \
    --auto_parallel true \
    --output_dir output/auto \
    "$@"
