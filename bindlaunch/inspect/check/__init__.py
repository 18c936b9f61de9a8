"""Audit running ranks: find them, observe them, judge what was seen, and show it."""
