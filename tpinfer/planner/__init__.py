"""Memory for each rank, worked out without weights, and advice."""
