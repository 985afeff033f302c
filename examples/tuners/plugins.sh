#!/usr/bin/env bash
# A plugin's loss and callback, registered as for ms-swift.
# Hardware: a CPU.
#   bash examples/tuners/plugins.sh [--flag value ...]
set -euo pipefail
here=$(dirname "$0")

bash "$here/../sft.sh" --external_plugins "$here/plugins.py" --loss_type focal --callbacks stop_file \
    --output_dir output/plugins "$@"
