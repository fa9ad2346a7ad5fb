"""Renderings of plans and runs: terminal, JSON and JUnit."""
