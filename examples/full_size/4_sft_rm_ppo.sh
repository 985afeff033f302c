#!/usr/bin/env bash
# SFT, a reward model, then PPO with a pre-training loss. The reward model is of another family, and every model is
# sharded. Further flags go to all three.
# Hardware: eight GPUs, and the `deepspeed` extra. On a CPU, name small models and one process.
#   [ACTOR=MODEL] [JUDGE=MODEL] [NPROC_PER_NODE=N] bash examples/full_size/4_sft_rm_ppo.sh [--flag value ...]
set -euo pipefail
data=$(dirname "$0")/../demo
actor=${ACTOR:-zai-org/GLM-4-9B-0414}
out=${OUTPUT:-output/rlhf}
export NPROC_PER_NODE=${NPROC_PER_NODE:-8}
common=(
    --dataset "$data/train.jsonl" --val_dataset "$data/val.jsonl" --deepspeed zero3 --num_train_epochs 1
    --per_device_train_batch_size 2 --per_device_eval_batch_size 10 --add_version false --save_final_model true
)

swiftrl sft --model "$actor" --output_dir "$out/sft" "${common[@]}" "$@"

swiftrl rlhf --rlhf_type rm --model "${JUDGE:-Qwen/Qwen2.5-0.5B-Instruct}" \
    --center_rewards_coefficient 0.01 \
    --output_dir "$out/rm" "${common[@]}" "$@"

# The actor, the critic and the reference share one base, each under its own adapter.
swiftrl rlhf --rlhf_type ppo --model "$actor" --adapters "$out/sft" \
    --reward_model "$out/rm" \
    --learning_rate 2e-5 \
    --critic_learning_rate 2e-4 \
    --num_ppo_epochs 2 \
    --ptx_dataset "$data/train.jsonl" \
    --ptx_coef 0.1 \
    --max_completion_length 16 \
    --missing_eos_penalty 1 \
    --eval_on_start true \
    --output_dir "$out/ppo" "${common[@]}" "$@"
