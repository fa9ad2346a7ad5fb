"""`testyard init`: a first `testyard.toml` and a workflow for GitHub, from what a project shows.

`survey` and `dependencies` read the project's files, and run none of them. `starter` writes the
config, and `workflow` fills `workflow.yml.j2`, which installs testyard from where `source` says.
"""
