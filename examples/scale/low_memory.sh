#!/usr/bin/env bash
# Colocated GRPO where the trainer and vLLM do not fit side by side: each frees the GPU while the other works. Every
# flag here costs time, so remove those that you do not need, starting with the last.
# Hardware: one GPU, and the `vllm` and `deepspeed` extras.
#   bash examples/scale/low_memory.sh [--flag value ...]
set -euo pipefail

bash "$(dirname "$0")/colocated.sh" \
    --gradient_checkpointing true \
    --sleep_level 1 \
    --offload_optimizer true \
    --offload_model true \
    --deepspeed zero3 \
    --output_dir output/low_memory \
    "$@"
