"""What history says: slowdowns, their causes, and costs."""
