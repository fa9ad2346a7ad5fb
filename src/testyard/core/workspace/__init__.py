"""The files under test: where they are, what git says of them, and copies of them.

Commands find their `project`, which lists its files by `tree`. The bot and bisections make a
`checkout`. The engine takes a `snapshot` of either. All of them call `git`.
"""
