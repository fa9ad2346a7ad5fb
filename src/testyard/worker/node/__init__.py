"""What happens on each node of an attempt, inside its container if it has one."""
