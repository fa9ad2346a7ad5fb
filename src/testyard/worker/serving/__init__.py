"""Runs a serving benchmark: several roles in one allocation, each under keepers of its own."""
