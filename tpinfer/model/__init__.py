"""A model's files, how it is split, how a rank loads its share, and the patches that make the share run."""
