"""Reads the JUnit reports of another CI as history."""
