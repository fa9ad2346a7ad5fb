"""Whether a test fits the GPUs of a stage."""
