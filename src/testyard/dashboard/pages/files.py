"""A run's logs and artifacts."""

import os
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import BinaryIO
from urllib.parse import quote

from starlette.responses import Response, StreamingResponse

from testyard.core.engine.ledger import Ledger
from testyard.core.store.artifacts import Artifacts
from testyard.dashboard import logs
from testyard.dashboard.logs import Log, logs_of
from testyard.dashboard.run_view import RunView
from testyard.dashboard.visit import Page, Visit, missing
from testyard.worker.events import Artifact

_CHUNK = 1 << 20
_ARTIFACTS_A_PAGE = 200


def listing(visit: Visit) -> Page:
    view, store = RunView(visit.board, visit.params.number), Artifacts(visit.board.database.home)
    shards = [s.name for one in view.planned.values() if one.config.artifacts for s in one.shards]
    made = [(shard, one) for shard in shards for one in _artifacts(view, shard).values()]
    shown = made[(visit.params.page - 1) * _ARTIFACTS_A_PAGE :][:_ARTIFACTS_A_PAGE]
    attempts = sorted(view.attempts, key=lambda one: (one.stage, len(one.shard), one.shard))
    return Page(
        "run_files.html",
        {
            "run": view,
            "attempts": [(one, logs_of(one)) for one in attempts],
            "artifacts": [(shard, one, store.size(one.digest)) for shard, one in shown],
            "withheld": _near_secrets(view),
            "total": len(made),
            "size": _ARTIFACTS_A_PAGE,
            "makes_artifacts": bool(shards),
        },
    )


def _near_secrets(view: RunView) -> set[str]:
    """The shards whose artifacts may hold a secret. No search could tell, as many are packed."""
    plan = view.board.run(view.id).plan
    return {
        shard.name
        for one in plan.stages
        if any(stage.config.secrets for stage in (one, *plan.needed_by(one)))
        for shard in one.shards
    }


def _artifacts(view: RunView, shard: str) -> dict[str, Artifact]:
    """Those of its last attempt."""
    ledger = Ledger("")
    for attempt in [one for one in view.attempts if one.shard == shard][-1:]:
        ledger.open(attempt.folder, attempt.events_end)
        ledger.read()
    return ledger.artifacts


def artifact(visit: Visit) -> Response:
    params, view = visit.params, RunView(visit.board, visit.params.number)
    found = _artifacts(view, params.shard or "").get(params.file or "")
    store = Artifacts(visit.board.database.home)
    if not found or store.size(found.digest) is None:
        raise missing(f"such artifact in run {view.id}")
    if params.shard in _near_secrets(view):
        raise missing("way to download the artifacts of a stage with secrets")
    return _attachment(store.path(found.digest).open("rb"), PurePosixPath(found.path).name)


def _named_log(visit: Visit, view: RunView) -> tuple[Log, list[Log]]:
    """And all of its shard's."""
    params = visit.params
    own = [log for one in view.attempts if one.shard == params.shard for log in logs_of(one)]
    for log in own:
        if (log.attempt.number, log.name) == (params.attempt, params.file):
            return log, own
    raise missing(f"such log in run {view.id}. If there was one, `testyard prune` has removed it")


def log(visit: Visit) -> Page:
    params, view = visit.params, RunView(visit.board, visit.params.number)
    found, siblings = _named_log(visit, view)
    try:
        window = logs.window(found, params.offset, (params.start, params.end))
    except OSError:
        raise missing("way to read this log") from None
    values = {"run": view, "log": found, "siblings": siblings, "window": window, "step": logs.PAGE}
    return Page("log.html", values)


def raw_log(visit: Visit) -> Response:
    found, _ = _named_log(visit, RunView(visit.board, visit.params.number))
    try:
        return _attachment(found.open(), f"{found.attempt.folder.name}-{found.name}")
    except OSError:
        raise missing("way to read this log") from None


def _attachment(file: BinaryIO, name: str) -> Response:
    """Never shown, whatever it holds. A log that grows is sent as far as it reaches now."""
    size = os.fstat(file.fileno()).st_size

    def chunks() -> Iterator[bytes]:
        with file:
            for at in range(0, size, _CHUNK):
                yield file.read(min(_CHUNK, size - at))

    headers = {
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, '', errors='replace')}",
        "Content-Security-Policy": "default-src 'none'; sandbox",
        "Content-Length": str(size),
    }
    return StreamingResponse(chunks(), headers=headers, media_type="application/octet-stream")
