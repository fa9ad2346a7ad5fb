"""What pytest would collect, as far as the source says. Nothing here imports a test.

The rules ask `collector.SourceTree`. It finds the test files through `files`, their names through
`outline` and `modules`, and their parameter ids through `cases`.
"""
