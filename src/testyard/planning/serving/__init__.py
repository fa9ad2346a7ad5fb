"""Turns the cases of serving benchmarks into steps, gates and shards."""
