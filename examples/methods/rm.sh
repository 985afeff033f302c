#!/usr/bin/env bash
# A reward model from the demo's pairs. Its checkpoint serves as --reward_model.
# Hardware: a CPU.
#   bash examples/methods/rm.sh [--flag value ...]
set -euo pipefail

bash "$(dirname "$0")/../dpo.sh" --rlhf_type rm --center_rewards_coefficient 0.01 --output_dir output/rm "$@"
