"""The dashboard's queries."""
