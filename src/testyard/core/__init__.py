"""What every run needs. It imports no feature."""
