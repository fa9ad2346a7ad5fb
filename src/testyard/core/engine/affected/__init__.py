"""Reuses a unit's results across commits, while all that it used is unchanged."""
