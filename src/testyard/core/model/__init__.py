"""The values and errors that several packages share.

Every other package imports from here, and these modules import only the worker's formats. A run's
values come in this order: `stage`, `request`, `plan`, `run`, `results`, `history`.
"""
