"""What image builds and CI jobs install, read from their files. Nothing read is executed."""
