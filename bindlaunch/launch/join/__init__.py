"""Several nodes as one job. Each node's helper carries letters through PyTorch's store to the one node that decides."""
