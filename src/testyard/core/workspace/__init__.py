"""The files under test: where they are, what git says of them, and their interpreter."""
