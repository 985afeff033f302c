#!/usr/bin/env bash
# Chat with a checkpoint in the terminal. CHECKPOINT is an adapter; by default, the demo's.
# Hardware: a CPU.
#   [CHECKPOINT=FOLDER] bash examples/after/chat.sh [--flag value ...]
set -euo pipefail
checkpoint=${CHECKPOINT:-$(ls -dt output/demo/v*/last-checkpoint | sed -n 1p)}

exec swiftrl infer --adapters "$checkpoint" "$@"
