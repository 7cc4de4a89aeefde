"""Runs the vision tower and the model on this rank's device."""
