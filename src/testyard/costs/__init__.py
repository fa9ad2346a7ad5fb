"""Shows where the GPU hours go.

The end of each run adds to the totals in `core/store/cost_totals.py`. `queries` reads a window of
them, `ranking` orders it, and `report` prints it for `testyard costs`. The dashboard shows the same
ranking.
"""
