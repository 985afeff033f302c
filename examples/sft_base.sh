#!/usr/bin/env bash
# Teaches a base model to chat with LoRA, in a template that it borrows. The embeddings of the chat tokens train too.
# Hardware: a CPU.
#   bash examples/sft_base.sh [--flag value ...]
set -euo pipefail

bash "$(dirname "$0")/sft.sh" \
    --model HuggingFaceTB/SmolLM2-135M \
    --chat_template "$(dirname "$0")/configs/chatml.jinja" \
    --learning_rate 1e-3 \
    --output_dir output/sft_base \
    "$@"
