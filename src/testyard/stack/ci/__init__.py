"""Finds the builds and matrix cells that CI systems and Makefiles ask for."""
