"""A companion that comes from another index or channel than its torch, and so is another build."""

from msgspec.structs import replace

from testyard.core.model.diagnostic import Diagnostic, Level
from testyard.stack.facts import COMPILED, Facts, needs_same_minor
from testyard.stack.origins import PYPI, Origin, origin_of
from testyard.stack.resolution import newest_torch
from testyard.stack.rules.companions.pairs import Pair

_RULE = "companion-index"
_CHECK_CUDA = ("torchvision", "torchaudio")  # Their import compares its CUDA with torch's.
_FINE_ON_CPU = ("torchaudio", "torchcodec")  # Their builds for the CPU work beside any torch.


def other_index(pair: Pair, version: str | None, facts: Facts) -> Diagnostic | None:
    name = pair.companion.name
    own, torch = origin_of(pair.companion, pair.install), origin_of(pair.torch, pair.torch_install)
    if pair.companion.is_conda and (message := _other_channel(pair, torch)):
        return pair.report(_RULE, Level.WARNING, message)
    if not own or not torch or own.device == torch.device or not _is_settled(pair, own, torch):
        return None
    # PyPI is only a guess, since a base image or a machine may configure another index.
    is_stated = PYPI not in (own.device, torch.device)
    if own.device == PYPI:
        own = replace(own, device=facts.pypi_build(name, version) if version else "")
    if torch.device == PYPI:
        release = newest_torch(pair.torch_install, facts)
        torch = replace(torch, device=release.default_cuda if release else "")
    if not _clash(name, version, own.device, torch.device):
        return None
    named = f"{name} {version}" if version else name
    message = f"{named} is {_built(own)}, but {pair.named_torch} is {_built(torch)}"
    fails = name in _CHECK_CUDA and own.device[0].isdecimal() and torch.device[0].isdecimal()
    level = Level.ERROR if fails and is_stated and pair.is_sure else Level.WARNING
    return pair.report(_RULE, level, f"{message}. Take both from one place")


def _is_settled(pair: Pair, own: Origin, torch: Origin) -> bool:
    """Whether the files show where both come from."""
    # What an earlier command has installed may have stayed, and have come from anywhere.
    for package, install in ((pair.companion, pair.install), (pair.torch, pair.torch_install)):
        if package.name in install.keeps and not package.build:
            return False
    # Beside an extra index, PyPI wins whenever it has a newer wheel.
    if not (torch.is_sole or pair.torch.exact):
        return False
    if not (own.is_sole or pair.companion.exact or pair.companion.name not in COMPILED):
        return False
    # A version such as +cu128 needs an index. If none is seen, it is given elsewhere, for both.
    by_name = (v for v in (pair.companion, pair.torch) if not v.is_conda and ".whl" not in v.text)
    needs_index = pair.install is pair.torch_install and any(one.build for one in by_name)
    is_guessed = PYPI in (own.device, torch.device) and not pair.install.all_indexes
    return not (needs_index and is_guessed)


def _clash(name: str, version: str | None, own: str, torch: str) -> bool:
    if not own or not torch or (own == "cpu" and name in _FINE_ON_CPU):
        return False
    if version and needs_same_minor(name, version) and "." in own and "." in torch:
        return own != torch
    return own.partition(".")[0] != torch.partition(".")[0]


def _built(origin: Origin) -> str:
    device = f"CUDA {origin.device}" if origin.device[0].isdecimal() else origin.device
    return f"built for {device}" + (f" ({origin.where})" if origin.where else "")


def _other_channel(pair: Pair, torch: Origin | None) -> str | None:
    name = pair.companion.name
    if not pair.torch.is_conda:
        if not torch or torch.device == PYPI:
            return None  # Conda brings a torch along, which may satisfy pip.
        return f"{name} comes from conda and is built for conda's torch, not for {pair.named_torch}"
    named = (one.index for one in (pair.companion, pair.torch))
    channels = [one.rstrip("/").rpartition("/")[2] for one in named if one]
    if set(channels) != {"pytorch", "conda-forge"}:
        return None
    return f"{name} comes from the channel {channels[0]}, but {pair.named_torch} from {channels[1]}"
