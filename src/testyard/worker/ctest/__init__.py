"""Runs a shard's part of a CTest folder.

`session` is the program that a keeper starts. It takes the tests from `listing`, asks `choice`
which are owed, lets `running` follow CTest, and keeps out of other shards' way by `locks`.
"""
