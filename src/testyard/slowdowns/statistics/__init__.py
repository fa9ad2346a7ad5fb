"""The mathematics of slowdowns and bisection, as pure functions."""
