#!/usr/bin/env bash
# Grounding. SFT teaches the model to write a box, then GRPO rewards the box's overlap with the true one.
# Further flags go to both.
# Hardware: a CPU.
#   bash examples/vision/find.sh [--flag value ...]
set -euo pipefail
here=$(dirname "$0")
python "$here/make_data.py" output/shapes

common=(
    --model HuggingFaceTB/SmolVLM-256M-Instruct
    --processor_kwargs '{"do_image_splitting": false, "size": {"longest_edge": 512}}'
    --torch_dtype float32
    --dataset output/shapes/find-train.jsonl
    --val_dataset output/shapes/find-val.jsonl
    --gradient_checkpointing false
    --gradient_accumulation_steps 1
    --add_version false
    --overwrite_output_dir true
)

swiftrl sft "${common[@]}" \
    --freeze_aligner false \
    --lora_rank 16 \
    --learning_rate 5e-4 \
    --per_device_train_batch_size 4 \
    --num_train_epochs 1 \
    --output_dir output/find-sft \
    "$@"

swiftrl rlhf --rlhf_type grpo "${common[@]}" \
    --adapters output/find-sft/last-checkpoint \
    --external_plugins "$here/../../plugins/box_overlap.py" \
    --reward_funcs box_iou \
    --per_device_train_batch_size 16 \
    --max_completion_length 24 \
    --learning_rate 5e-5 \
    --max_steps 30 \
    --eval_on_start true \
    --log_completions true \
    --output_dir output/find-grpo \
    "$@"
