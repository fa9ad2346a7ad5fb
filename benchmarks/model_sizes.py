"""Holds the sizes and bounds of `testyard fit` against what transformers builds."""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from testyard.fit.assessment import Worker
from testyard.fit.models import ModelFinder
from testyard.fit.sizes import ModelSize

REFERENCE = Path(__file__).with_name("model_sizes_reference.py")
LONG = 1_000_000  # the tokens for which the reference gives the cache
TOLERANCE = 0.02

Model = dict[str, Any]


def reference(python: str, *arguments: object) -> Iterator[Model]:
    command = [python, REFERENCE, *map(str, arguments)]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return map(json.loads, output.splitlines())


def size_of(model: Model) -> ModelSize | None:
    """A config from a folder is sized where it lies, since its quantisation may lie beside it."""
    with tempfile.TemporaryDirectory() as folder:
        if not (path := Path(model["name"])).is_absolute():
            path = Path(folder, "config.json")
            path.write_text(json.dumps(model["config"]))
        size = ModelFinder([Path.cwd()]).size(str(path), None, None)
    return size if isinstance(size, ModelSize) else None


def renamed(model: Model) -> Model:
    """With no name that testyard knows, every family gets the bound."""
    text = re.sub(
        r'"(model_type": |architectures": \[)"', r"\g<0>Other", json.dumps(model["config"])
    )
    return model | {"config": json.loads(text)}


def report(title: str, models: Iterable[Model]) -> bool:
    """Prints the figures and each model that is wrong, and says whether all are right."""
    sized = [(model, size_of(model)) for model in models]
    errors, shares, caches, wrong = [], [], [], []
    for model, size in sized:
        if not size or not model.get("parameters"):
            continue
        share = size.weights.parameters / model["parameters"]
        if size.is_counted:
            errors.append(abs(share - 1))
        else:
            shares.append(share)
        if abs(share - 1) > TOLERANCE if size.is_counted else share > 1:
            wrong.append(f"{model['name']}: {share:.3f} of the parameters")
        if size.cache and "cached" in model:
            elements = Worker(size=size, tokens=LONG, cache_bits=8).cache_bytes
            caches.append(elements)
            if elements > model["cached"]:
                wrong.append(f"{model['name']}: caches {elements:,}, not {model['cached']:,}")
    counted = sum(size.is_counted for _, size in sized if size)
    unknown = sum(not size for _, size in sized)
    print(f"{title}: {len(sized)} configs, {counted} counted, {unknown} unknown, the rest bounded")
    print(f"  {len(errors)} counts compared: off by at most {max(errors, default=0):.2%}")
    middle, most = statistics.median(shares or [0]), max(shares, default=0)
    print(f"  {len(shares)} bounds compared: median {middle:.0%} of the count, at most {most:.2%}")
    print(f"  {len(caches)} caches compared; {len(wrong)} wrong", *wrong, sep="\n    ")
    return not wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="one that has torch and transformers")
    parser.add_argument("--configs", type=Path, help="a folder of files named *_config.json")
    parser.add_argument("--variations", type=int, default=4, help="of each family; default: 4")
    options = parser.parse_args()
    is_right = True
    if options.configs:
        files = sorted(options.configs.absolute().glob("*_config.json"))
        files = [file for file in files if not file.name.endswith("quant_config.json")]
        is_right = report(options.configs.name, reference(options.python, *files))
    families = reference(options.python, options.variations)
    built = [model for model in families if "parameters" in model]
    is_right &= report("transformers", built)
    is_right &= report("transformers, under other names", map(renamed, built))
    return int(not is_right)


if __name__ == "__main__":
    sys.exit(main())
