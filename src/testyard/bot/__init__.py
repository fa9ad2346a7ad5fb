"""Turns comments and pushes into runs, and guards the merge."""
