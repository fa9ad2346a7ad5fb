"""The queries of the bot's tables, one module for each. The core's schema defines the tables."""
