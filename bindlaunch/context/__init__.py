"""Who started us, who we are in the job, and what we were granted."""
