#!/bin/bash
# The batch shell starts the ranks of one node itself, with the command line of MLPerf's bind_launch.
#   sbatch dcu_node.sbatch train.py --lr 0.1
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --gres=dcu:4
set -eu

python3 -m bind_launch --nsockets_per_node 1 --ncores_per_socket 32 \
    --nproc_per_node "$SLURM_NTASKS_PER_NODE" --no_hyperthreads --no_membind "$@"
echo "all ranks succeeded"
