"""Watch whether the ranks make progress, for the hang clock and the account of time."""
