"""Loads the JUnit reports of another CI as history.

`builds` sorts the files into builds and stages, `reader` parses each, `results` makes one result
for each test, and `importer` stores every build as an ended run.
"""
