#!/usr/bin/env bash
# nodes.sh as a Slurm job. Five minutes before its time is up it saves and stops; submitted again, it resumes.
# Hardware: a Slurm cluster with two nodes of eight GPUs.
#   In the repository's folder: sbatch examples/scale/slurm.sh [--flag value ...]
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=8 --exclusive
#SBATCH --time=4:00:00 --signal=TERM@300
set -euo pipefail
export NNODES=$SLURM_JOB_NUM_NODES
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR

srun bash -c 'NODE_RANK=$SLURM_NODEID exec bash "$@"' - "$SLURM_SUBMIT_DIR/examples/scale/nodes.sh" \
    --resume_from_checkpoint auto \
    --save_steps 100 \
    --save_total_limit 2 \
    "$@"
