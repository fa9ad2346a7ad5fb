"""What runs once on each node of a job, and what the node remembers for the tests.

The dispatcher runs `prepare` before any test, and `commands` between and after them. The keepers
and the plugin read the `state` that `prepare` has saved.
"""
