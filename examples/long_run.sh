#!/usr/bin/env bash
# The demo as a job that may be interrupted: stop it with Ctrl-C or `kill`, and run the same line again. Once it has
# finished, that exits with 0 and does nothing.
# Hardware: a CPU.
#   bash examples/long_run.sh [--flag value ...]
set -euo pipefail

exec bash "$(dirname "$0")/demo/train.sh" \
    --resume_from_checkpoint auto \
    --save_steps 5 \
    --save_total_limit 2 \
    --reward_timeout 60 \
    --reward_on_error skip \
    --output_dir output/long_run \
    "$@"
