"""One module a command, named after it. Each imports what is slow only when it runs."""
