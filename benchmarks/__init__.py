"""Measure bindlaunch beside its peers: `python -m benchmarks [NAME...]` from the top of the checkout."""
