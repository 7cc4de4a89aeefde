"""Models and layers that Transformers lacks."""
