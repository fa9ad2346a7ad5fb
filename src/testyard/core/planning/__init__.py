"""From catalog, request and history to a plan. Nothing here starts a process or writes a file."""
