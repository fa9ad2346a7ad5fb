"""What an importer hands back: a config that is known to load, and what it leaves to the user."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from testyard.core.config.files import Document
from testyard.core.config.pools import read_pools
from testyard.core.config.stages import read_defaults, read_stages, stages_by_todo
from testyard.core.model.errors import UsageError
from testyard.core.model.stage import CONFIG, Pool, Stage
from testyard.importers.writer import Section, Value, render

SITE_NOTE = (
    "Pools run on this machine until a site file (--site FILE) sets their executor and partition."
)
NO_COMMAND_YET = "false"  # so that removing the todo alone makes no pass


class Imported(Struct, frozen=True):
    text: str
    stages: tuple[Stage, ...]
    pools: dict[str, Pool]  # those that a stage uses
    notes: tuple[str, ...] = ()


def load(heading: str, sections: Iterable[Section]) -> Imported:
    """Reads the text back as every other command will, before anything is written."""
    text = render(heading, sections)
    fix = "Nothing was written. Correct the name or the value where it comes from."
    try:
        text.encode()
        config = Document(text, CONFIG)
        pools = read_pools(config, None)
        definitions = read_stages(config, read_defaults(config), pools)
    except UnicodeEncodeError as error:
        line = text.split("\n")[text.count("\n", 0, error.start)]
        raise UsageError(f"a name is not UTF-8 text: {line!a}", fix) from None
    except UsageError as error:
        raise UsageError(f"the imported config would not load: {error.message}", fix) from None
    stages = tuple(one.stage for one in definitions)
    notes = tuple(
        f"{source}: {some_of(names, 2)} cannot run until this is done: {todo}"
        for (todo, source), names in stages_by_todo(definitions).items()
    )
    return Imported(text, stages, {stage.pool: pools[stage.pool] for stage in stages}, notes)


def not_imported(todos: list[str]) -> Section:
    """Nothing tells when those tests would run, so this stage is in every plain run."""
    values: dict[str, Value] = {
        "name": "Not_imported",
        "command": NO_COMMAND_YET,
        "skip_when_only": [],
        "todo": todos,
    }
    return Section(("stage",), values, "Remove this stage with its last item.")


def some_of(names: Sequence[str], limit: int = 5) -> str:
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
