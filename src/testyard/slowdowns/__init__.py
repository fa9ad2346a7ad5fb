"""Finds slowdowns, and the commits that caused them."""
