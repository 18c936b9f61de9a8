#!/bin/bash
# One launcher a node. Two minutes before the time limit, Slurm sends SIGUSR1, on which the ranks save and go on;
# when the job is requeued, they resume.
#   sbatch preemptible.sbatch train_ddp.py --checkpoint state.pt
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

exec srun --kill-on-bad-exit bindlaunch --nproc_per_node "${RANKS_PER_NODE:-auto}" --grace 2m "$@"
