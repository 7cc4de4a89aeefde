"""How the calls of a Python program reach the ranks: in its own process, or in processes that `Engine` starts."""
