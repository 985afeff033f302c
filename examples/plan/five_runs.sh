#!/usr/bin/env bash
# Plan five runs at full size, as docs/planning.md shows them. Further flags go to each plan.
# Hardware: any. It needs no weights and no data.
#   bash examples/plan/five_runs.sh [--flag value ...]
set -euo pipefail
models=output/configs
python "$(dirname "$0")/make_configs.py" $models

# 1. GRPO on images, with every memory flag turned on.
for gpus in 2xA100-80GB 2xRTX4090-24GB; do
MAX_PIXELS=200704 swiftrl plan rlhf --rlhf_type grpo --model $models/Qwen2.5-VL-3B --gpus $gpus \
    --tuner_type lora --lora_rank 16 --freeze_vit false --freeze_aligner false --reward_funcs accuracy \
    --max_length 2048 --max_completion_length 1024 --per_device_train_batch_size 2 --num_generations 4 \
    --deepspeed zero3_offload --use_vllm true --vllm_gpu_memory_utilization 0.5 --vllm_max_model_len 2048 \
    --vllm_tensor_parallel_size 2 --sleep_level 1 --offload_model true --offload_optimizer true \
    --move_model_batches 16 "$@"
done

# 2. GSPO with LoRA: 512 prompts a rollout, 128 an update.
swiftrl plan rlhf --rlhf_type grpo --model $models/Qwen2.5-7B --gpus 8xA100-80GB \
    --tuner_type lora --lora_rank 16 --importance_sampling_level sequence --beta 0 --reward_funcs accuracy \
    --max_length 2048 --max_completion_length 1024 --num_generations 5 --generation_batch_size 2560 \
    --per_device_train_batch_size 5 --gradient_accumulation_steps 16 --max_tokens_per_micro_batch 20480 \
    --use_vllm true --vllm_tensor_parallel_size 2 "$@"

# 3. DPO on long prompts.
swiftrl plan rlhf --rlhf_type dpo --model $models/Qwen2.5-0.5B --gpus 8xV100-16GB \
    --tuner_type full --max_length 4096 --gradient_accumulation_steps 1 --deepspeed zero3_offload "$@"

# 4. PPO with four models.
swiftrl plan rlhf --rlhf_type ppo --model $models/GLM-4-9B --reward_model $models/Reward-350M --gpus 8xV100-16GB \
    --tuner_type full --max_length 256 --max_completion_length 256 --per_device_train_batch_size 4 \
    --deepspeed zero3 --offload_ref_model true "$@"

# 5. PPO on two nodes: 128 prompts with 8 samples each.
swiftrl plan rlhf --rlhf_type ppo --model $models/Qwen2.5-3B --gpus 8xA100-80GB --nodes 2 \
    --tuner_type full --reward_funcs accuracy --max_length 2048 --max_completion_length 2048 --num_generations 8 \
    --per_device_train_batch_size 4 --gradient_accumulation_steps 16 "$@"
