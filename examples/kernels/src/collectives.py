def all_reduce(parts: list[list[float]]) -> list[float]:
    return [sum(values) for values in zip(*parts, strict=True)]
