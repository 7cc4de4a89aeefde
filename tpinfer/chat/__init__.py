"""A conversation that grows a line at a time, and the terminal that it is typed at."""
