"""Frozen values and errors that the packages share."""
