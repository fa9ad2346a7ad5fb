"""The mathematics of slowdowns, as pure functions that know numbers and positions but no commits.

`steps` finds the change points of a series. `search` chooses a bisection's next move, from the
probabilities that `posterior` works out.
"""
