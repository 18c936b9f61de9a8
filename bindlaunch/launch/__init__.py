"""Make a plan true: bind, spawn, supervise and relay output."""
