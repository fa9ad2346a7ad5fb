"""A run as one file, which asks for nothing else and runs no script."""

import base64
import hashlib
from pathlib import Path

from markupsafe import Markup

from testyard.core.model.errors import UsageError
from testyard.dashboard.board import Board
from testyard.dashboard.pages.run import overview
from testyard.dashboard.queries.results import Wanted
from testyard.dashboard.rendering import STATIC, templates
from testyard.dashboard.run_view import RunView

_FAILURES_IN_FULL = 200
_TESTS_LISTED = 20_000  # a browser is slow beyond this; those that need a look come first


def write_page(board: Board, run_id: int, path: Path) -> None:
    view, style = RunView(board, run_id), (STATIC / "style.css").read_text()
    text = templates.get_template("standalone.html").render(
        overview(view, _FAILURES_IN_FULL),
        results=view.results(Wanted(), 0, _TESTS_LISTED),
        style=Markup(style),
        style_digest=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        link=None,
    )
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
