"""What a repository says about its tests: `testyard.toml`, lists, waivers and durations.

`project.py` joins the readers here into one `ProjectConfig`, from which `core.planning` works.
Features take part through `hooks.py`.
"""
