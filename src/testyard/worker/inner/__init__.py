"""Finds the tests of each pytest that a script or a command starts.

`hook` makes such a pytest load `plugin/inner.py`, which writes its events to a file of its own.
When the script has ended, `sessions` reads these files, and `results` joins them and judges.
"""
