#!/usr/bin/env bash
# Merge a checkpoint into a model of its own. CHECKPOINT is an adapter; by default, the demo's.
# Hardware: a CPU.
#   [CHECKPOINT=FOLDER] bash examples/after/export.sh [--flag value ...]
set -euo pipefail
checkpoint=${CHECKPOINT:-$(ls -dt output/demo/v*/last-checkpoint | sed -n 1p)}

swiftrl export --adapters "$checkpoint" --merge_lora true --output_dir output/exported "$@"
