#!/usr/bin/env bash
# One of PEFT's other tuners, by its name. --tuner_kwargs holds that tuner's own config.
# Hardware: a CPU.
#   bash examples/tuners/peft.sh [--flag value ...]
set -euo pipefail
here=$(dirname "$0")

bash "$here/../sft.sh" --tuner_type oft --tuner_kwargs '{"oft_block_size": 16}' --output_dir output/peft "$@"
