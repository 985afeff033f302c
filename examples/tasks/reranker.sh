#!/usr/bin/env bash
# A reranker, trained listwise. A query is computed once for all its documents.
# Hardware: a CPU.
#   bash examples/tasks/reranker.sh [--flag value ...]
set -euo pipefail
python "$(dirname "$0")/make_data.py" output/shop

swiftrl sft \
    --task_type reranker \
    --model HuggingFaceTB/SmolLM2-135M-Instruct \
    --dataset output/shop/search_train.jsonl \
    --val_dataset output/shop/search_val.jsonl \
    --loss_type listwise_reranker \
    --gradient_accumulation_steps 8 \
    --learning_rate 5e-4 \
    --num_train_epochs 1 \
    --per_device_eval_batch_size 16 \
    --eval_on_start true \
    --output_dir output/reranker \
    "$@"
