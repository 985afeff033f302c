#!/usr/bin/env bash
# The demo, graded by a model behind an OpenAI-compatible endpoint. Groups go to the judge as they finish, and a
# completion that it fails on is left out.
# Hardware: a server for the judge, and a CPU.
#   JUDGE_BASE_URL=http://127.0.0.1:8000/v1 JUDGE_MODEL=NAME bash examples/methods/judged.sh [--flag value ...]
set -euo pipefail
root=$(dirname "$0")/../..

exec bash "$root/examples/demo/train.sh" \
    --external_plugins "$root/plugins/llm_judge.py" \
    --reward_funcs llm_judge \
    --reward_num_workers 2 \
    --reward_concurrency 8 \
    --reward_on_error skip \
    --output_dir output/judged \
    "$@"
