"""Refuses a command line that holds a secret, since plans, jobs and reports repeat it."""

import os

from testyard.core.model.errors import UsageError
from testyard.core.model.plan import Plan
from testyard.worker.spellings import is_distinct, lines_of


def refuse_typed_secrets(plan: Plan) -> None:
    request = plan.request
    words = (*request.targets, *request.pytest_args, *request.inherited.values())
    typed = "\n".join((*words, *(request.submission.words or ())))
    names = {name for one in plan.stages for name in (*one.config.secrets, *one.masked)}
    for name in sorted(names):
        if any(is_distinct(line) and line in typed for line in lines_of(os.environ.get(name, ""))):
            raise UsageError(
                f"the arguments hold the value of {name}, and would be stored with it",
                f"Let the tests read it from the environment. In a test's id, write <{name}>.",
            )
