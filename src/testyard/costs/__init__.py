"""Where the GPU hours go."""
