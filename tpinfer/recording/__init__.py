"""Work on a whole recording, of any length: search, and chapters. It asks the engine about a few frames at a time."""
