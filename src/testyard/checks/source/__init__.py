"""What pytest would collect, as far as the source says."""
