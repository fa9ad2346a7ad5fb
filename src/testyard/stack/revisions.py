"""Images and stack findings of commits, read from a git directory without a checkout.

`folder` is a bare repository or a folder of a working tree. An unknown revision is a `UsageError`.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from testyard.core.config.files import Document, decode
from testyard.core.model.diagnostic import Diagnostic
from testyard.core.model.errors import Source, UsageError
from testyard.core.model.stage import CONFIG
from testyard.core.workspace.tree import Revision
from testyard.stack.differences import ImageDifference, differences
from testyard.stack.model import StackSettings
from testyard.stack.rules import diagnostics_of
from testyard.stack.settings import read_stack
from testyard.stack.survey import Survey


def image_differences(folder: Path, before: str, after: str) -> list[ImageDifference]:
    with _survey(folder, before) as old, _survey(folder, after) as new:
        return differences(old, new)


def stack_diagnostics(folder: Path, revision: str) -> list[Diagnostic]:
    with _survey(folder, revision) as survey:
        return diagnostics_of(survey)


def added_diagnostics(folder: Path, before: str, after: str) -> list[Diagnostic]:
    """Those of `after` that `before` lacks, wherever their lines have moved."""

    def key(finding: Diagnostic) -> object:
        return finding.rule, finding.severity, finding.source.path, finding.identity

    old, added = Counter(map(key, stack_diagnostics(folder, before))), []
    for finding in stack_diagnostics(folder, after):
        old[key(finding)] -= 1
        added += [finding] if old[key(finding)] < 0 else []
    return added


@contextmanager
def _survey(folder: Path, revision: str) -> Iterator[Survey]:
    with Revision(folder, revision) as tree:
        content = tree.read(CONFIG) if CONFIG in tree.paths else None
        try:
            config = Document(decode(content or b""), CONFIG)
            survey = Survey(tree, read_stack(config))
        except UsageError as error:  # a commit cannot be corrected, and its images still count
            survey = Survey(tree, StackSettings())
            survey.repository.note(error.source or Source(CONFIG), error.message)
        yield survey
