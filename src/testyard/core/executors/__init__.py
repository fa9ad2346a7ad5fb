"""Executors launch an attempt, poll many, cancel, and find one again. They decide nothing."""
