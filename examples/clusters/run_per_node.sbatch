#!/bin/bash
# One `stepwatch run` on each node. It is requeued at the time limit and after a hang, and
# submitted again without a slow host. UNTESTED on a real Slurm: see docs/clusters.md.
#
#   RUN=/shared/run7 sbatch run_per_node.sbatch
#
#SBATCH --job-name=train
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

: "${RUN:?set RUN to a folder that all nodes share}"
readonly HUNG=70 PREEMPTED=75 EVICTED=76 MOST_RELAUNCHES=20
# A new job's count of restarts begins at 0, so its predecessor hands its own count on.
relaunches=$((${EARLIER_RELAUNCHES:-0} + ${SLURM_RESTART_COUNT:-0}))

# This shell gets SIGTERM from scancel, and from a preemption that Slurm requeues by itself.
# The trap also keeps the shell waiting while the ranks save.
slurm_is_ending_the_job=false
trap 'slurm_is_ending_the_job=true' TERM

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
status=0
# srun exits with the highest status of its tasks. It must not kill the others at the first.
srun --kill-on-bad-exit=0 stepwatch run \
  --dir "$RUN/record" --hang-timeout 5m --startup-timeout 20m --grace 150s \
  --on-straggler evict --max-restarts 3 \
  --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu \
  --rdzv-backend c10d --rdzv-endpoint "${hosts%%$'\n'*}:29400" --rdzv-id "$SLURM_JOB_ID" \
  train.py --checkpoints "$RUN/checkpoints" || status=$?

if $slurm_is_ending_the_job || ((status != HUNG && status != PREEMPTED && status != EVICTED)); then
  exit "$status"
elif ((relaunches >= MOST_RELAUNCHES)); then
  echo "Giving up after $relaunches relaunches; see: stepwatch report $RUN/record" >&2
elif ((status == EVICTED)); then
  # Exclusions are given at submission, so this takes a new job. The file grows with each eviction.
  evicted=$(<"$RUN/record/exclude.txt")
  EARLIER_RELAUNCHES=$((relaunches + 1)) sbatch --exclude="${EXCLUDED:+$EXCLUDED,}$evicted" "$0"
else
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
