"""What tests use beyond the tree, as facts that a later run can check before it reuses a pass.

`variables` says which variables count, and `files` stamps files. The engine uses both for what it
can see itself. `on_node` uses them in the job, for what `setup` left and for the node's own files.
"""
