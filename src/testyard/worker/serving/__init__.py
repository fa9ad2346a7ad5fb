"""Runs one case of a serving benchmark: its servers and its clients, side by side.

The planner describes the case with `spec`. The step's runner calls `benchmark`, each keeper calls
`role`, and `readings` finds the metrics in what they print.
"""
