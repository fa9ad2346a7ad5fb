"""Finds slowdowns in the history of runs, and the commits that caused them.

The commands `slowdowns` and `bisect`, the bot and the dashboard call it. It reads the core's store,
and starts its samples through the engine.

    queries -> series -> detection -> questions -> bisector <-> sampler

`model` has the values, `store` keeps them and `report` words them. `statistics` holds the
mathematics, and `comparison` holds one run against its base.
"""
