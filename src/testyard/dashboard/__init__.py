"""The dashboard, its JSON API and its metrics. All of them only read.

`server` opens the socket, and starts the bot beside the dashboard if there is a config. `app` maps
each address to a function in `pages` or `api`, and `access` decides who may read. A page gets a
`PageRequest`, through which it reaches the `Sources`, and returns a template with its values.
"""
