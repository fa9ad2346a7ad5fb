"""Carries out stored runs and judges them."""
