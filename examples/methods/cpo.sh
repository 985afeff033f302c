#!/usr/bin/env bash
# CPO: DPO's loss without a reference model, beside the SFT loss.
# Hardware: a CPU.
#   bash examples/methods/cpo.sh [--flag value ...]
set -euo pipefail

bash "$(dirname "$0")/../dpo.sh" --rlhf_type cpo --output_dir output/cpo "$@"
