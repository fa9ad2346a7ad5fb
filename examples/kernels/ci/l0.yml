version: 0.0.1
l0:
- condition:
    ranges:
      system_gpu_count: {lte: 1}
  tests:
  - tests/test_attention.py
  - tests/test_matmul.py::test_matmul
  - tests/test_serving.py ISOLATION
- condition:
    ranges:
      system_gpu_count: {lte: 1}
      compute_capability: {gte: 9.0}
  tests:
  - tests/test_matmul.py::test_fp8_matmul TIMEOUT (2)
- condition:
    ranges:
      system_gpu_count: {gte: 2}
  tests:
  - tests/test_collectives.py
