"""Goes on the PYTHONPATH of Hydra's trials, which may run in an environment without bindlaunch."""
