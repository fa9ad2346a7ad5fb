"""Follows shell scripts on paper: what they would run, with which arguments."""
