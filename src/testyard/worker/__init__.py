"""What runs beside the tests.

This package is copied into each attempt's folder under another name. So it uses relative imports,
Python 3.9 and the standard library alone; only `plugin` may import pytest.
"""
