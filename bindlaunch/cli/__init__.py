"""The command line: thin click commands, loaded on demand."""
