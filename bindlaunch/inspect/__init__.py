"""Look at running ranks and at nodes: observations first, then pure findings."""
