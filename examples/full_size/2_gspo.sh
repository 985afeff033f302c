#!/usr/bin/env bash
# GSPO with LoRA on a 7B model, from data and a reward function in verl's layout. A rollout is 512 prompts x 5 samples,
# and a step trains on 128 of those prompts.
# Hardware: eight 80 GB GPUs, and the `vllm` extra.
#   [TRAIN=train.parquet] [REWARD=file.py:function] bash examples/full_size/2_gspo.sh [--flag value ...]
set -euo pipefail

NPROC_PER_NODE=${NPROC_PER_NODE:-8} swiftrl rlhf --rlhf_type grpo \
    --model Qwen/Qwen2.5-7B-Instruct \
    --dataset "${TRAIN:-hf::BytedTsinghua-SIA/DAPO-Math-17k#17000}" \
    --reward_funcs "${REWARD:-$(dirname "$0")/verl_reward.py:compute_score}" \
    --importance_sampling_level sequence \
    --epsilon 0.0003 \
    --epsilon_high 0.0004 \
    --beta 0 \
    --temperature 1 \
    --num_generations 5 \
    --per_device_train_batch_size 10 \
    --gradient_accumulation_steps 8 \
    --generation_batch_size 2560 \
    --max_length 2048 \
    --truncation_strategy delete \
    --max_completion_length 1024 \
    --max_tokens_per_micro_batch 20480 \
    --lora_rank 16 \
    --learning_rate 1e-5 \
    --use_vllm true \
    --vllm_tensor_parallel_size 2 \
    --output_dir output/gspo \
    "$@"
