"""Shows where the GPU hours go.

The end of each run adds to the totals in `core/store/cost_totals.py`. `ranking` reads a window of
them, and `report` prints it for `testyard costs`. The dashboard shows the same ranking.
"""
