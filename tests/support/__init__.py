"""What the tests share: stand-in machines, and ways to run and watch real processes."""
