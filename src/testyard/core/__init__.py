"""What every run needs. The features and the commands build on it, and it imports none of them.

`config` and `workspace` read the project, and `planning` makes a plan. The `engine` carries it out
through `executors`, `store` keeps the run, and `report` shows it. `model` has their shared values.
"""
