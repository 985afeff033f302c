#!/usr/bin/env bash
# GRPO teaches a 256M vision-language model to count the circles of one colour. The vision tower stays frozen.
# Hardware: a CPU.
#   bash examples/vision/count.sh [--flag value ...]
set -euo pipefail
here=$(dirname "$0")
python "$here/make_data.py" output/shapes

# One tile an image: the processor's default, 17, is too slow for a CPU.
swiftrl rlhf --rlhf_type grpo \
    --model HuggingFaceTB/SmolVLM-256M-Instruct \
    --processor_kwargs '{"do_image_splitting": false, "size": {"longest_edge": 512}}' \
    --torch_dtype float32 \
    --dataset output/shapes/count-train.jsonl \
    --val_dataset output/shapes/count-val.jsonl \
    --external_plugins "$here/../../plugins/counting.py" \
    --reward_funcs count \
    --num_generations 8 \
    --per_device_train_batch_size 16 \
    --max_completion_length 12 \
    --beta 0 \
    --lora_rank 16 \
    --learning_rate 2e-4 \
    --max_steps 30 \
    --gradient_checkpointing false \
    --eval_on_start true \
    --per_device_eval_batch_size 40 \
    --log_completions true \
    --output_dir output/count \
    "$@"
