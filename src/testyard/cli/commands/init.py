import click

_TEMPLATE = """\
# Every key is optional. See the result with `testyard plan`.

[tests]
timeout = "60m"  # for each test
retries = 0      # a test that passes when retried is reported as flaky

[[stage]]
name = "tests"
# tests = ["tests/unit", "tests/test_api.py::test_health"]  # default: what pytest collects
# budget = "30m"  # as many shards as it takes to stay below this

# [[stage]]
# name = "lint"
# command = "ruff check ."
"""


@click.command("init")
def command() -> None:
    """Write a testyard.toml to start from."""
    from testyard.cli.context import CommandContext
    from testyard.core.config.files import write_config
    from testyard.core.model.stage import CONFIG

    path = CommandContext().project.root / CONFIG
    write_config(path, _TEMPLATE, "Edit it, or move it away first.")
    click.echo(f"Wrote {path}. Next: testyard run -j auto")
