"""`--follow`: the target starts its own workers, and each is bound as soon as its place is known."""
