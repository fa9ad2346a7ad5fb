from pathlib import Path

import click


@click.command("serve")
@click.option(
    "--config",
    "path",
    required=True,
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The server's pools and repositories.",
)
@click.option("--listen", metavar="HOST:PORT", help="Instead of the config's address.")
def command(path: Path, listen: str | None) -> None:
    """Answer /bot commands on pull requests, and guard the merge.

    Stopping the server stops no job: the next start carries on with them.
    """
    import logging

    from msgspec import structs

    from testyard.server.config import read_config
    from testyard.server.serve import serve

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%F %T")
    logging.getLogger("testyard").setLevel(logging.INFO)
    config = read_config(path)
    serve(structs.replace(config, listen=listen or config.listen))
