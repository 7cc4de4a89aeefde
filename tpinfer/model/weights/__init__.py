"""From files on the hub or on disk to this rank's tensors."""
