"""The queries of the bot's tables."""
