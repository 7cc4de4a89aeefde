"""The process group, how a model is split, and how each rank loads its part."""
