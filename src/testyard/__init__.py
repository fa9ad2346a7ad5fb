"""Continuous integration for repositories whose tests need GPUs."""

__version__ = "0.1.0"
