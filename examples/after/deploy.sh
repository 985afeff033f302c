#!/usr/bin/env bash
# Serve a checkpoint at http://127.0.0.1:8000/v1. CHECKPOINT is an adapter; by default, the demo's.
# Hardware: one GPU and the `vllm` extra, or a CPU and the `serve` extra.
#   [CHECKPOINT=FOLDER] bash examples/after/deploy.sh [--flag value ...]
set -euo pipefail
checkpoint=${CHECKPOINT:-$(ls -dt output/demo/v*/last-checkpoint | sed -n 1p)}

exec swiftrl deploy --adapters "$checkpoint" --served_model_name demo "$@"
