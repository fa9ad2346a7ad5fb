"""What runs beside the tests, on the machine that has the GPUs.

The engine writes a `job` and a zipapp of this package into an attempt's `folder`, an executor
starts the `supervisor` there, and the engine reads the `events` that come back. So the package uses
relative imports, Python 3.9 and the standard library alone. Only `plugin` may import pytest.
"""
