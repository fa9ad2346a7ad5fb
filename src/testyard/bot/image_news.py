"""What a pull request does to the images that CI builds, and to the version stack."""

from pathlib import Path

from click import unstyle
from msgspec import structs

from testyard.bot.pipeline import Tested
from testyard.core.model.diagnostic import Level
from testyard.stack.report import difference_lines
from testyard.stack.revisions import added_diagnostics, image_differences

_FINDINGS_KEPT = 50
_TEXT_KEPT = 20_000


def with_image_news(mirror: Path, tested: Tested) -> Tested:
    """Against the base, so that only the change's own doing shows. None of it is a verdict."""
    assert tested.base
    built = [
        one for one in image_differences(mirror, tested.base, tested.commit) if one.built_by_ci
    ]
    *lines, _summary = difference_lines(built)
    findings = [
        f"{one.source}: {one.severity}: {one.message} [{one.rule}]"
        for one in added_diagnostics(mirror, tested.base, tested.commit)
        if one.severity is not Level.NOTE
    ]
    images = unstyle("\n".join(lines)).strip()[:_TEXT_KEPT]
    return structs.replace(tested, images=images, findings=tuple(findings[:_FINDINGS_KEPT]))
