"""Write an sbatch script for a launch or a sweep, and hand it to Slurm."""
