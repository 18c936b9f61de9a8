"""Watch a job from one loop, and end it."""
