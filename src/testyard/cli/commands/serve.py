import os
from pathlib import Path

import click

from testyard.cli import options


@click.command("serve")
@options.server_config("The server's config, which names the bot's pools and repositories.")
@click.option(
    "--listen",
    metavar="HOST:PORT",
    help="Where to listen. Default: as the config says, or else 127.0.0.1:8400.",
)
@click.option("--public", is_flag=True, help="Let anyone who can reach it read the dashboard.")
def command(path: Path | None, listen: str | None, public: bool) -> None:
    """Serve the dashboard. With a config, also answer /bot commands and guard the merge.

    Without a config it shows this project's history. Beyond this machine, the dashboard needs a
    token in $TESTYARD_READ_TOKEN, or --public.

    Stopping the server stops no job: the next start carries on with them.
    """
    import logging

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%F %T")
    logging.getLogger("testyard").setLevel(logging.INFO)
    if path:
        _with_the_bot(path, listen, public)
    else:
        _alone(listen, public)


def _with_the_bot(path: Path, listen: str | None, public: bool) -> None:
    from msgspec import structs

    from testyard.bot.config import DashboardConfig, read_config
    from testyard.dashboard.server import serve_with_bot

    config = read_config(path)
    if public:
        dashboard = structs.replace(config.dashboard or DashboardConfig(), public=True)
        config = structs.replace(config, dashboard=dashboard)
    serve_with_bot(structs.replace(config, listen=listen or config.listen))


def _alone(listen: str | None, public: bool) -> None:
    from testyard.bot.config import LISTEN
    from testyard.cli.context import CommandContext
    from testyard.dashboard.server import local_sources, serve_history

    context, site = CommandContext(), os.environ.get("TESTYARD_SITE")
    sources = local_sources(context.starter, Path(site).absolute() if site else None)
    serve_history(sources, listen or LISTEN, public)
