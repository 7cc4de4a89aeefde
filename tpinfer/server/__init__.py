"""The HTTP front end, on a thread of rank 0. It gives the core requests, and is handed each step's outputs."""
