"""Recordings in, transcripts out. `http/speech.py` has the routes."""
