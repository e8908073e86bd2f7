#!/bin/bash
# One task for each GPU, and no torchrun. UNTESTED on a real Slurm: see docs/clusters.md.
#
#   RUN=/shared/run7 sbatch task_per_gpu.sbatch
#
#SBATCH --job-name=train
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

: "${RUN:?set RUN to a folder that all nodes share}"
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export MASTER_ADDR=${hosts%%$'\n'*} MASTER_PORT=29500
export STEPWATCH_DIR=$RUN/record STEPWATCH_HANG_TIMEOUT=5m STEPWATCH_GRACE=150s

status=0
srun --kill-on-bad-exit=1 python train.py --checkpoints "$RUN/checkpoints" || status=$?
stepwatch report "$STEPWATCH_DIR" || true # it exits with 1 if it has findings
exit "$status"
