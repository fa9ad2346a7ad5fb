import pytest
from kernels import matmul, to_fp8


@pytest.mark.parametrize("size", [2, 64])
def test_matmul(size):
    identity = [[float(row == column) for column in range(size)] for row in range(size)]
    matrix = [[float(row - column) for column in range(size)] for row in range(size)]
    assert matmul(identity, matrix) == matrix


def test_fp8_matmul():
    ((product,),) = matmul([[to_fp8(0.3), to_fp8(1.7)]], [[2.0], [1.0]])
    assert product == pytest.approx(2.3, rel=0.07)
