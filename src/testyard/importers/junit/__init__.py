"""Loads the JUnit reports of another CI as history.

`builds` sorts the files into builds and stages, `reader` parses each, `naming` gives each test its
id, `results` makes one result for each, and `importer` stores every build as an ended run.
"""
