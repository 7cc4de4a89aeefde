"""A client of `tpinfer serve`, for `--server`. It imports no torch."""
