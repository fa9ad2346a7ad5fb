"""Asks the forge for what webhooks missed, and puts it into the inbox as they would have."""
