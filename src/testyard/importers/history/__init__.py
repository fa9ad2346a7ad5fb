"""Loads the history of another CI."""
