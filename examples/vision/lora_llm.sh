#!/usr/bin/env bash
# LoRA on the language model, while the vision tower and the aligner train whole at a lower rate.
# Hardware: a CPU.
#   bash examples/vision/lora_llm.sh [--flag value ...]
set -euo pipefail
here=$(dirname "$0")

bash "$here/sft.sh" --tuner_type lora_llm --vit_lr 1e-5 --aligner_lr 1e-5 --output_dir output/lora_llm "$@"
