"""`bindlaunch why`: what a job is doing, or why it ended."""
