"""Fit says whether a test fits the GPUs of a stage, so that one that cannot is never queued.

`testyard.features` hands the planner the rule in `requirements.py` and the warnings in
`measured.py`. `testyard fit` and `testyard check` use the same arithmetic.
"""
