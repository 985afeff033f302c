#!/usr/bin/env bash
# bash examples/scale/colocated.sh [--flag value ...]
# The demo, sampled by vLLM on the GPU that trains. It needs the `vllm` extra. If memory is short, add in this order:
#   --sleep_level 1   --offload_optimizer true   --offload_model true   --deepspeed zero3
set -euo pipefail

bash "$(dirname "$0")/../demo/train.sh" \
    --use_vllm true \
    --output_dir output/colocated \
    "$@"
