"""Finds faults by reading a repository, without running any of it."""
