"""The one place that calls Slurm's programs."""
