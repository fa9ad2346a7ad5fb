"""Imports TensorRT-LLM's stage maps, with the conventions that Jenkins reads into them.

`stages` reads the maps through `groovy`, `templates` says what the words in a stage's name mean,
and `importer` puts the config together.
"""
