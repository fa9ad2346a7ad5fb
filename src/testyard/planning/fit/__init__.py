"""Which tests a stage's GPUs cannot hold."""
