"""`testyard import`: takes over what a repository's present CI has. Nothing that is read is run.

`scripts` and `tensorrt_llm` each make a `testyard.toml`, which `config` writes and reads back.
`junit` loads another CI's reports into the store as history. `init` starts from a project
that has no such CI. Only the commands call them.
"""
