"""What the commands do as a step of GitHub Actions. `core/report` has the formats."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from testyard.core.report.workflow_commands import Annotation, TextOnly
from testyard.worker.folder import MARKER_VARIABLE

if TYPE_CHECKING:
    from testyard.core.model.plan import Plan
    from testyard.core.model.results import Report

# The runner drops a summary of more than 1 MiB. Some room is left for the step's other commands.
_MAX_SUMMARY = 1000 << 10


def _is_inside_test() -> bool:
    """Tests inherit the step's variables. One under plain pytest may name a summary of its own."""
    is_runners = Path(os.environ.get("GITHUB_STEP_SUMMARY", "")).name.startswith("step_summary_")
    return MARKER_VARIABLE in os.environ or ("PYTEST_CURRENT_TEST" in os.environ and is_runners)


def is_step() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true" and not _is_inside_test()


@contextlib.contextmanager
def printing_only_text() -> Iterator[None]:
    """Within it only `annotate` gives the runner commands."""
    with contextlib.ExitStack() as stack:
        if is_step():
            stack.enter_context(contextlib.redirect_stdout(TextOnly(sys.stdout)))
            stack.enter_context(contextlib.redirect_stderr(TextOnly(sys.stderr)))
        yield


def annotate(annotations: Iterable[Annotation], err: bool = False) -> None:
    stream = sys.stderr if err else sys.stdout
    write = stream.write_commands if isinstance(stream, TextOnly) else stream.write
    with contextlib.suppress(BrokenPipeError):
        write("".join(f"{one}\n" for one in annotations))
        stream.flush()


def publish(plan: "Plan", report: "Report", root: Path, as_json: bool) -> None:
    """The runner reads both streams, so with `--json` the annotations go to standard error."""
    if is_step():
        from testyard.core.report.annotations import annotations_of

        annotate(annotations_of(plan, report, root, _top_of(root)), err=as_json)
    if (path := os.environ.get("GITHUB_STEP_SUMMARY")) and not _is_inside_test():
        from testyard.core.report.step_summary import step_summary
        from testyard.core.report.terminal import say

        try:
            with open(path, "ab") as file:
                gap = b"\n\n" * bool(used := os.fstat(file.fileno()).st_size)
                if not (text := step_summary(plan, report, root, _MAX_SUMMARY - used)):
                    raise OSError(0, "it is full")
                file.write(gap + text)
        except OSError as error:
            say(f"warning: cannot write the step's summary to {path}: {error.strerror}", err=True)


def _top_of(root: Path) -> Path:
    """On a runner without git, the checkout is no repository."""
    from testyard.core.workspace.git import top_folder

    workspace = Path(os.environ.get("GITHUB_WORKSPACE") or root).resolve()
    return top_folder(root) or (workspace if root.is_relative_to(workspace) else root)
