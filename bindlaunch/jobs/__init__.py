"""Many launches from one description: sweeps, Slurm jobs and timed comparisons."""
