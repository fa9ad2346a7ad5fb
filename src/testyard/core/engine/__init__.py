"""Carries out plans and judges them, for the commands, the bot and bisections.

`start` stores a run, and its `owner` ticks the `reconciler`, which hands `jobs` to the executors.
Their `events` make the run's `state` and then its `verdict`, which `ending` gives to the store.
"""
