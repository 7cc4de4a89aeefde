"""The command line: a file for each command, and what rank 0 prints."""
