#!/bin/bash
# srun starts a task for each rank, and `bindlaunch exec` stands where bind.sh would.
#   sbatch task_per_rank.sbatch python train.py --lr 0.1
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --exclusive
set -eu

bind="bindlaunch exec --cpu=${CPU_POLICY:-exclusive} --ib=single --cluster=${CLUSTER:-} --"
srun --mpi=pmi2 --label --kill-on-bad-exit bash -c "$bind \"\$@\"" rank "$@"
