import time

import pytest
from kernels import fused_softmax, softmax


@pytest.fixture(scope="module")
def model():
    time.sleep(1)  # stands for loading weights
    return lambda length: [position % 7 / 3 for position in range(length)]


@pytest.mark.parametrize("length", [16, 256, 4096])
def test_weights_sum_to_one(model, length):
    assert sum(softmax(model(length))) == pytest.approx(1)


def test_fused_kernel(model):
    assert fused_softmax(model(16)) == softmax(model(16))
