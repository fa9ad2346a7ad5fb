import os

from collectives import all_reduce


def test_all_reduce():
    devices = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    assert all_reduce([[1.0, 2.0] for _ in devices]) == [2.0, 4.0]
