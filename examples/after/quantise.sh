#!/usr/bin/env bash
# Merge a checkpoint and quantise it to 4 bits with GPTQ. CHECKPOINT is an adapter; by default, the demo's.
# Hardware: one GPU, or a CPU for a small model. It needs the `compress` extra.
#   [CHECKPOINT=FOLDER] bash examples/after/quantise.sh [--flag value ...]
set -euo pipefail
checkpoint=${CHECKPOINT:-$(ls -dt output/demo/v*/last-checkpoint | sed -n 1p)}

swiftrl export --adapters "$checkpoint" \
    --quant_method gptq \
    --quant_bits 4 \
    --dataset "$(dirname "$0")/../demo/train.jsonl" \
    --quant_n_samples 64 \
    --output_dir output/quantised \
    "$@"
