#!/bin/bash
#SBATCH --job-name=queued.yaml
#SBATCH --output=/mnt/job/queued.sweep/submissions/20261229-151404-queued.yaml/slurm-%A_%a.out
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --time=0:10:00
#SBATCH --array=0-1
set -e
unset MASTER_ADDR MASTER_PORT
cd /mnt/job
exec srun --ntasks=1 --ntasks-per-node=1 --kill-on-bad-exit --export=ALL --cpu-bind=none \
    bindlaunch sweep --manifest=/mnt/job/queued.sweep/submissions/20261229-151404-queued.yaml/manifest.json --part "$SLURM_ARRAY_TASK_ID"
