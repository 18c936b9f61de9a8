"""This folder goes on the PYTHONPATH of a followed target, so it holds nothing but the hook."""
