#!/usr/bin/env bash
# bash examples/methods/preference.sh [--rlhf_type orpo|cpo|simpo|dpo] [--flag value ...]
# SimPO, or another method for pairs, on the demo's rows. It runs on a CPU.
set -euo pipefail

bash "$(dirname "$0")/../dpo.sh" --rlhf_type simpo --output_dir output/preference "$@"
