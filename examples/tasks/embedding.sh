#!/usr/bin/env bash
# An embedding, trained by InfoNCE with hard and in-batch negatives. Its first 64 dimensions also work alone.
# Hardware: a CPU.
#   bash examples/tasks/embedding.sh [--flag value ...]
set -euo pipefail
python "$(dirname "$0")/make_data.py" output/shop

swiftrl sft \
    --task_type embedding \
    --model sentence-transformers/all-MiniLM-L6-v2 \
    --dataset output/shop/search_train.jsonl \
    --val_dataset output/shop/search_val.jsonl \
    --tuner_type full \
    --mrl_dims '{"64": 1, "384": 1}' \
    --infonce_temperature 0.05 \
    --learning_rate 5e-5 \
    --num_train_epochs 2 \
    --per_device_eval_batch_size 16 \
    --eval_on_start true \
    --output_dir output/embedding \
    "$@"
