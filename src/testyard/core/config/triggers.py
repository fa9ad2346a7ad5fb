"""Reads `[[trigger]]` tables, which say what starts a run on the server without a command.

The project's config checks them when it loads, and the bot acts on those of the base branch.
"""

from datetime import UTC, datetime
from typing import Literal

from msgspec import Struct

from testyard.core.config.files import Document, Table, key_types
from testyard.core.model.errors import Source, UsageError
from testyard.worker.ids import matches_name

Occasion = Literal["push", "pull_request", "label", "schedule", "merge_group"]
_OWN_KEYS = {"label": "label", "schedule": "cron"}


class Trigger(Struct, frozen=True, kw_only=True):
    source: Source
    on: Occasion  #: The event that starts a run.
    #: The branch that is pushed to, tested or merged into. Only `*` is special. Without it every
    #: branch counts, and a schedule tests the default branch.
    branch: str | None = None
    label: str | None = None  #: The label that starts a run, with `on = "label"`.
    cron: str | None = None  #: When a schedule starts a run, in UTC, as in `"0 3 * * *"`.
    run: str = ""  #: The flags that select the stages, as for `/bot run`.

    def covers(self, branch: str) -> bool:
        return self.branch is None or matches_name(self.branch, branch)

    def last_due(self, now: float) -> float | None:
        from cronsim import CronSim

        times = CronSim(self.cron or "", datetime.fromtimestamp(int(now) + 1, UTC), reverse=True)
        return next((time.timestamp() for time in times), None)


_KEYS = {name: kind for name, kind in key_types(Trigger).items() if name != "source"}


def read_triggers(config: Document) -> list[Trigger]:
    return [_trigger(table) for table in config.top.array("trigger")]


def _trigger(table: Table) -> Trigger:
    settings = table.settings(_KEYS, "[[trigger]]")
    if "on" not in settings:
        raise UsageError("this trigger does not say when", 'Add on = "push".', table.source)
    trigger = Trigger(source=table.source, **{key: one.value for key, one in settings.items()})
    for occasion, key in _OWN_KEYS.items():
        if trigger.on == occasion and key not in settings:
            fix = f'Add {key} = "...".'
            raise UsageError(f"a {occasion} trigger needs {key}", fix, table.source)
        if trigger.on != occasion and key in settings:
            fix = f'Remove it, or write on = "{occasion}".'
            raise UsageError(f"{key} has no effect on {trigger.on}", fix, settings[key].source)
    if trigger.cron is not None:
        from cronsim import CronSimError

        try:
            trigger.last_due(0)
        except CronSimError as error:
            fix = 'Give minute, hour, day, month and weekday, as in "0 3 * * *".'
            raise UsageError(f"cron: {error}", fix, settings["cron"].source) from None
        if "*" in (trigger.branch or ""):
            raise UsageError("a schedule tests one branch", "Name it.", settings["branch"].source)
    return trigger
