"""Sweeps that were written for other tools, read as job files."""
