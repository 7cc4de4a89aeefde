"""From a video's sound to timed lines of text, with Whisper."""
