"""Makes a `testyard.toml` from what a repository has. Nothing that is read is executed."""
