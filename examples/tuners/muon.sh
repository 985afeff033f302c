#!/usr/bin/env bash
# Full tuning with Muon for the hidden matrices, and AdamW for the rest.
# Hardware: a CPU.
#   bash examples/tuners/muon.sh [--flag value ...]
set -euo pipefail
here=$(dirname "$0")

bash "$here/../sft.sh" --tuner_type full --optimizer muon --learning_rate 1e-4 --output_dir output/muon "$@"
