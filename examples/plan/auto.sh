#!/usr/bin/env bash
# bash examples/plan/auto.sh [--flag value ...]
# Full tuning with the layout left to swiftrl, on every visible GPU or on the CPU. The global batch is 16.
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
