#!/usr/bin/env bash
# Full tuning with GaLore, whose optimizer state has a low rank. It needs the extra `galore`.
# Hardware: a CPU.
#   bash examples/tuners/galore.sh [--flag value ...]
set -euo pipefail
here=$(dirname "$0")

bash "$here/../sft.sh" --tuner_type full --use_galore true --galore_rank 16 --output_dir output/galore "$@"
