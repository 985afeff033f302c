#!/usr/bin/env bash
# SFT on videos, each a list of frames: which way does the circle move? Video files go in the same column.
# Hardware: a CPU.
#   bash examples/vision/video.sh [--flag value ...]
set -euo pipefail
here=$(dirname "$0")
python "$here/make_data.py" output/shapes

FPS_MAX_FRAMES=2 swiftrl sft \
    --model HuggingFaceTB/SmolVLM-256M-Instruct \
    --processor_kwargs '{"do_image_splitting": false, "size": {"longest_edge": 512}}' \
    --dataset output/shapes/move-train.jsonl \
    --val_dataset output/shapes/move-val.jsonl \
    --acc_strategy seq \
    --per_device_train_batch_size 4 \
    --gradient_accumulation_steps 1 \
    --learning_rate 3e-4 \
    --num_train_epochs 1 \
    --eval_on_start true \
    --output_dir output/move \
    "$@"
