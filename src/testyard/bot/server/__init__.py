"""The long-running process: webhook intake, and the loops that act on what is stored."""
