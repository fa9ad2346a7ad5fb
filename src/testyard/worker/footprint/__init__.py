"""Records what a launch uses: files, variables and programs, and for a unit its code.

`keeping` and `merging` run in the keeper. The other modules run in each Python of the launch, where
`startup/customize.py` loads them outside `sys.modules` and calls `recorder.start`. They import only
what every Python has loaded, and bind it at once, since tests patch `os`.
"""
