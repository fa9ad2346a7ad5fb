"""TensorRT-LLM: its stage maps, and the conventions that its Jenkins pipeline reads into them."""
