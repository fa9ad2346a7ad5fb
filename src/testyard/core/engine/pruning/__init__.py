"""Bounds what the state takes of the disk."""
