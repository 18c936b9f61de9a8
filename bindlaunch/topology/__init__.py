"""What the machine has, as a frozen model, read through one source object."""
