#!/usr/bin/env bash
# Full GRPO of a 30B mixture of experts. Each node's GPUs split the experts, and vLLM sleeps while they train.
# Hardware: two nodes of eight 80 GB GPUs and 512 GiB of RAM, and the `deepspeed` and `vllm` extras.
#   NODE_RANK=0 MASTER_ADDR=node0 [TRAIN=train.parquet] bash examples/full_size/moe_grpo.sh [--flag value ...]
set -euo pipefail

NNODES=${NNODES:-2} NPROC_PER_NODE=${NPROC_PER_NODE:-8} swiftrl rlhf --rlhf_type grpo \
    --model Qwen/Qwen3-30B-A3B \
    --dataset "${TRAIN:-hf::BytedTsinghua-SIA/DAPO-Math-17k#17000}" \
    --reward_funcs "$(dirname "$0")/verl_reward.py:compute_score" \
    --tuner_type full \
    --deepspeed zero1 \
    --expert_parallel_size 8 \
    --importance_sampling_level sequence \
    --epsilon 0.0003 \
    --epsilon_high 0.0004 \
    --beta 0 \
    --num_generations 8 \
    --per_device_train_batch_size 8 \
    --gradient_accumulation_steps 4 \
    --max_length 2048 \
    --max_completion_length 4096 \
    --learning_rate 1e-6 \
    --use_vllm true \
    --vllm_tensor_parallel_size 4 \
    --sleep_level 2 \
    --output_dir output/moe_grpo \
    "$@"
