"""Decisions about a job. Nothing here reads a clock or makes a system call."""
