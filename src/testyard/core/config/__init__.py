"""What a repository says about its tests: `testyard.toml`, lists, waivers and durations."""
