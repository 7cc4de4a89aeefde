"""Which tokens each step runs, and which pages hold them. Nothing here uses torch."""
