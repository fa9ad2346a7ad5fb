"""The bot: it answers `/bot` commands on pull requests, runs pipelines and sets the gate.

`server` starts its loops, which pass work to each other through the tables of `store`. A command
goes through these modules, in order:

    webhooks, polling -> dispatch -> commands (grammar) -> actions -> prepare
        -> running -> gate -> sending

It speaks to GitHub or Gitea through `forge`, and starts and ticks runs through the engine.
"""
