"""From options to a Plan that can start: observe, plan, reserve."""
