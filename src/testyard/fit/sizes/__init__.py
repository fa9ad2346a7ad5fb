"""Model sizes, read from a checkpoint's headers or its config. No tensor is loaded."""
