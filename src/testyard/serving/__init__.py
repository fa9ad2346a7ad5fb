"""Serving benchmarks: configs in TensorRT-LLM's perf-sanity format, engines, and `[perf]`."""
