"""Planning decides what a run will do, and never imports the user's code.

It reads `core.config` and history, and hands a plan to `core.engine`. Start at `planner.py`.
"""
