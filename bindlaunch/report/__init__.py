"""Show a topology, a plan or a running job, as text, JSON or SVG."""
