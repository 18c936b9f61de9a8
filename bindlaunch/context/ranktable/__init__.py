"""Ascend rank tables: read, check, make, and find this server in them."""
