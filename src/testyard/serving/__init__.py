"""Serving benchmarks: servers under load from clients, with their metrics held against baselines.

`testyard.features` hands the planner `steps.py`, and `testyard perf` calls `submission.py`. The
steps run in the worker's `serving` package.
"""
