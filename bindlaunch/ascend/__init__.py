"""Ascend: rank tables, HCCL's settings and msrun."""
