"""The version stack: what builds install, and whether it goes together."""
