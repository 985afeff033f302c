#!/usr/bin/env bash
# SimPO: no reference model, and rewards that are divided by the length.
# Hardware: a CPU.
#   bash examples/methods/simpo.sh [--flag value ...]
set -euo pipefail

bash "$(dirname "$0")/../dpo.sh" --rlhf_type simpo --output_dir output/simpo "$@"
