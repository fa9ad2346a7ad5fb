"""Toy kernels. They run on the CPU, so that the example needs no GPU."""

import ctypes
import math

Matrix = list[list[float]]


def matmul(left: Matrix, right: Matrix) -> Matrix:
    columns = list(zip(*right, strict=True))
    return [[sum(a * b for a, b in zip(row, c, strict=True)) for c in columns] for row in left]


def to_fp8(value: float) -> float:
    """Round to three bits of mantissa."""
    mantissa, exponent = math.frexp(value)
    return math.ldexp(round(mantissa * 16) / 16, exponent)


def softmax(scores: list[float]) -> list[float]:
    top = max(scores)
    weights = [math.exp(score - top) for score in scores]
    total = sum(weights)
    return [weight / total for weight in weights]


def fused_softmax(scores: list[float]) -> list[float]:
    ctypes.string_at(0)  # the fault that its waiver describes
    return softmax(scores)
