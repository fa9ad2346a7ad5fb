"""The version stack: what a repository's builds install, and whether it goes together.

Nothing is built or run. `inventory` finds the builds that `ci` files ask for. `dockerfile` and
`shell` follow their steps, and `programs` says what each step does to an `environment`.
`requirements`, `pyproject`, `conda` and `pixi` read the lists of packages. `rules` holds the result
against `facts`, `revisions` compares two commits, and `live` asks what is really installed. The
commands `stack`, `image-diff` and `check` call it, as do the bot and `slowdowns`.
"""
