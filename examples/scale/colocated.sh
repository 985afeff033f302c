#!/usr/bin/env bash
# The demo, sampled by vLLM on the GPU that trains.
# Hardware: one GPU, and the `vllm` extra.
#   bash examples/scale/colocated.sh [--flag value ...]
set -euo pipefail

bash "$(dirname "$0")/../demo/train.sh" \
    --use_vllm true \
    --output_dir output/colocated \
    "$@"
