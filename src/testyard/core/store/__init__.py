"""The database: runs, attempts, results and history."""
