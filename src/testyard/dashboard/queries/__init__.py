"""The queries that several pages share. Each reads a bounded number of rows, by an index."""
