#!/usr/bin/env bash
# ORPO: SFT and a preference in one loss, with no reference model.
# Hardware: a CPU.
#   bash examples/methods/orpo.sh [--flag value ...]
set -euo pipefail

bash "$(dirname "$0")/../dpo.sh" --rlhf_type orpo --output_dir output/orpo "$@"
