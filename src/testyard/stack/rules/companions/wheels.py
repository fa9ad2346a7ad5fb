"""A companion whose name, address or page says that it is built for another torch."""

from msgspec.structs import replace
from packaging.version import Version

from testyard.core.model.diagnostic import Diagnostic, Level
from testyard.stack.environment import Package
from testyard.stack.facts import COMPILED, version_of
from testyard.stack.origins import TorchTag, indexes_of, page_tag, wheel_tag
from testyard.stack.resolution import admits
from testyard.stack.rules.companions.pairs import Pair

_STABLE_ABI = Version("2.9")  # From here on, a wheel can be built to load in every later torch.
_MINORS = 40


def other_torch(pair: Pair) -> Diagnostic | None:
    companion = pair.companion
    if tag := wheel_tag(companion):
        is_older = _suits(tag, pair.torch, or_later=True)
        may_be_stable = "abi3" in companion.text or companion.name in COMPILED
        is_stable = may_be_stable and Version(tag.series[0]) >= _STABLE_ABI
        if _suits(tag, pair.torch) or (is_older and is_stable):
            return None
        message = f"{companion.name} is built for torch {tag.series[0]}, not for {pair.named_torch}"
        # An older wheel loads for as long as torch keeps the symbols that it uses.
        level = Level.ERROR if pair.is_sure and not is_older else Level.WARNING
        return pair.report("companion-wheel", level, message, tag.text.source)
    is_by_name = companion.specifier is not None and ".whl" not in companion.text
    pages = list(filter(None, map(page_tag, indexes_of(companion, pair.install))))
    if not is_by_name or not pages or any(_suits(one, pair.torch) for one in pages):
        return None
    # Only a warning, since pip may find a source release that it likes better, and build that.
    page = pages[0]
    message = f"this page has wheels for torch {page.series[0]}, not for {pair.named_torch}"
    found = pair.report("companion-wheel", Level.WARNING, message, page.text.source)
    return replace(found, identity=f"page {page.series[0]}")


def _suits(tag: TorchTag, torch: Package, or_later: bool = False) -> bool:
    """Patch releases of torch share their wheels."""
    series, first = list(tag.series), Version(tag.series[0])
    if or_later:
        series += [f"{first.major}.{minor}" for minor in range(first.minor, _MINORS)]
    if exact := version_of(torch.exact or ""):
        return f"{exact.major}.{exact.minor}" in series
    return any(admits(torch, f"{one}.{patch}") for one in series for patch in ("0a0", 0, 1, 2, 9))
