"""Renders plans and runs: for the terminal, as JSON, and as JUnit XML.

Commands call these modules with the values that the planner and the engine return. The bot and the
dashboard share `text` and `metrics`.
"""
