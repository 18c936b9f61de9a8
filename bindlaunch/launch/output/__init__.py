"""What a job writes: relayed output, logs and the run's record."""
