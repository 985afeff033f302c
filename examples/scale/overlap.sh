#!/usr/bin/env bash
# The demo, with a server that samples the next rollout while this one trains.
# Hardware: two GPUs, and the `vllm` extra.
#   CUDA_VISIBLE_DEVICES=1 swiftrl rollout --model HuggingFaceTB/SmolLM2-135M-Instruct --vllm_max_model_len 512 &
#   CUDA_VISIBLE_DEVICES=0 bash examples/scale/overlap.sh [--flag value ...]
set -euo pipefail

bash "$(dirname "$0")/../demo/train.sh" \
    --use_vllm true \
    --vllm_mode server \
    --async_generate true \
    --output_dir output/overlap \
    "$@"
