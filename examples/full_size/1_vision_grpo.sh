#!/usr/bin/env bash
# GRPO on images for a 3B model, with adapters on the vision tower too. No memory flag is set by hand: the layout is
# searched for these GPUs.
# Hardware: two GPUs of 24 GB or more, and the `vllm` and `deepspeed` extras.
#   bash examples/full_size/1_vision_grpo.sh [--flag value ...]
set -euo pipefail
here=$(dirname "$0")
python "$here/../vision/make_data.py" output/shapes

NPROC_PER_NODE=${NPROC_PER_NODE:-2} MAX_PIXELS=200704 swiftrl rlhf --rlhf_type grpo \
    --model Qwen/Qwen2.5-VL-3B-Instruct \
    --dataset output/shapes/count-train.jsonl \
    --val_dataset output/shapes/count-val.jsonl \
    --external_plugins "$here/../../plugins/counting.py" \
    --reward_funcs count \
    --lora_rank 16 \
    --lora_alpha 64 \
    --freeze_vit false \
    --freeze_aligner false \
    --max_length 2048 \
    --max_completion_length 1024 \
    --num_generations 4 \
    --per_device_train_batch_size 2 \
    --temperature 1 \
    --top_k 80 \
    --learning_rate 1e-6 \
    --log_completions true \
    --auto_parallel true \
    --output_dir output/vision_grpo \
    "$@"
