"""Works out what a shell script would run, with which arguments, and runs none of it.

`dockerfile` and `ci` hand scripts to `interpreter.Shell`, which reports each call to `programs`.
"""
