"""Masks the secrets in imported results."""

import functools
import os
from collections.abc import Collection, Sequence
from pathlib import Path

from msgspec import structs

from testyard.core.model.results import Result
from testyard.worker.masking import Aliases, alias_of, conftests_above


def masked(results: list[Result], names: Collection[str], root: Path) -> list[Result]:
    """Masks the secrets in the results, and in their ids as a run would.

    `names` are the variables that hold secrets, and `root` is where ids start.
    """
    aliases = Aliases([(name, os.environ.get(name, "")) for name in sorted(names)])
    if not aliases.mask:
        return results

    @functools.cache
    def public(file: str) -> bytes:
        path = Path(os.path.normpath(root / file))
        if not (path.is_relative_to(root) and path.suffix == ".py"):  # a report may name any path
            return b""
        files = filter(os.path.isfile, (path, *conftests_above(path, root)))
        return aliases.public([file.encode(errors="replace") + b"::"], files)

    def renamed(texts: Sequence[str], files: Sequence[str]) -> list[str]:
        found = [
            aliases.find(text, functools.partial(public, file))
            for text, file in zip(texts, files, strict=True)
        ]
        new, taken = list(texts), set[str]()
        for at in sorted(range(len(new)), key=found.__getitem__):
            new[at] = alias_of(texts[at], found[at], taken.__contains__)
            taken.add(new[at])
        return new

    def of(result: Result, test: str, file: str) -> Result:
        metrics = [one for one in result.metrics if not aliases.is_secret_number(one.value)]
        labels = renamed([one.name for one in metrics], [file] * len(metrics))
        return structs.replace(
            result,
            id=test,
            reason=aliases.mask.text(result.reason),
            detail=aliases.mask.text(result.detail),
            metrics=tuple(
                structs.replace(one, name=label, unit=aliases.mask.text(one.unit))
                for one, label in zip(metrics, labels, strict=True)
            ),
        )

    files = [one.id.partition("::")[0] for one in results]
    return list(map(of, results, renamed([one.id for one in results], files), files))
