#!/usr/bin/env bash
# A classifier of a shop's messages. The labels are names, which the checkpoint and its export keep.
# Hardware: a CPU.
#   bash examples/tasks/classifier.sh [--flag value ...]
set -euo pipefail
python "$(dirname "$0")/make_data.py" output/shop

swiftrl sft \
    --task_type seq_cls \
    --model HuggingFaceTB/SmolLM2-135M-Instruct \
    --dataset output/shop/classes_train.jsonl \
    --val_dataset output/shop/classes_val.jsonl \
    --learning_rate 5e-4 \
    --num_train_epochs 2 \
    --per_device_eval_batch_size 16 \
    --eval_on_start true \
    --output_dir output/classifier \
    "$@"
