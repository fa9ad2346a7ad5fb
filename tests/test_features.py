import subprocess
import sys

import pytest

PLAN = """
import sys
from testyard.cli import main
try:
    main(["plan", "test_a.py"])
except SystemExit as end:
    assert not end.code
print(*(name for name in ("fit", "serving", "stack", "bot") if f"testyard.{name}" in sys.modules))
"""


@pytest.mark.parametrize(
    ("table", "imported"), [("", ""), ("[fit]", "fit"), ("[perf]", "serving"), ("[stack]", "stack")]
)
def test_a_plan_imports_only_the_features_whose_tables_are_there(project, table, imported):
    project.tests("def test_x(): pass")
    project.config(f"[tests]\ngpus = 0\n{table}")
    command = [sys.executable, "-c", PLAN]
    done = subprocess.run(command, cwd=project.root, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == imported
