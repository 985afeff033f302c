#!/usr/bin/env bash
# Full PPO of a 3B model with a rule for a reward, on 128 prompts x 8 samples a step. The layout is searched.
# Hardware: two nodes of eight 80 GB GPUs, and the `vllm` and `deepspeed` extras.
#   On each node: NODE_RANK=0|1 MASTER_ADDR=FIRST_NODE bash examples/full_size/5_auto_ppo.sh [--flag value ...]
set -euo pipefail

NNODES=${NNODES:-2} NPROC_PER_NODE=${NPROC_PER_NODE:-8} swiftrl rlhf --rlhf_type ppo \
    --model Qwen/Qwen2.5-3B-Instruct \
    --dataset "${TRAIN:-AI-MO/NuminaMath-TIR}" \
    --reward_funcs accuracy \
    --tuner_type full \
    --max_length 2048 \
    --max_completion_length 2048 \
    --num_generations 8 \
    --per_device_train_batch_size 4 \
    --gradient_accumulation_steps 16 \
    --learning_rate 1e-6 \
    --auto_parallel true \
    --output_dir output/auto_ppo \
    "$@"
