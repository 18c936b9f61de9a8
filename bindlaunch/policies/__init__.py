"""Pure functions that decide what each rank gets. They yield the frozen Plan."""
