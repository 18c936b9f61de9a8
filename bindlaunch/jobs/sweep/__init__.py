"""From a YAML grid to finished, bound runs."""
