"""What only a real GPU can show. `python -m tests.gpu` runs it, and needs neither pytest nor a network."""
