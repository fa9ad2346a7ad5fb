"""Steps had no tag in the formats 0001 and 0002. Those in plans still open.

A job is read only by the worker that was copied into its folder with it.
"""

import msgspec
import pytest

from testyard.core.model.plan import decode_step
from testyard.worker.job import CommandStep, ImageStep, PytestStep, ServingStep, Step, Suite
from testyard.worker.serving.spec import Serving

SERVING = {"roles": [], "gpus_per_node": 4, "patience": 9, "metrics": []}
BUILD = ["{worker_python}", "-I", "{worker}", "build-image", "{task}"]


def decoded(fields):
    return msgspec.json.decode(msgspec.json.encode(fields), type=Step, dec_hook=decode_step)


@pytest.mark.parametrize(
    ("old", "step"),
    [
        ({"command": ["make"]}, CommandStep("a", 5, ("make",))),
        ({"command": BUILD}, ImageStep("a", 5)),
        ({"serving": SERVING}, ServingStep("a", 5, Serving((), 4, 9, ()))),
        (
            {"suite": {"root": ".", "cwd": "b"}, "import_timeout": 7},
            PytestStep("a", 5, 7, Suite(".", "b")),
        ),
    ],
)
def test_a_step_without_a_tag_gets_its_kind(old, step):
    empty = {"name": "a", "timeout": 5, "import_timeout": 0, "command": [], "suite": None}
    assert decoded(empty | old) == step == decoded(step)


@pytest.mark.parametrize("fields", [3, {}, {"kind": "new"}, {"kind": []}, {"kind": "pytest"}])
def test_what_is_no_step_is_refused(fields):
    with pytest.raises(msgspec.ValidationError):
        decoded(fields)
