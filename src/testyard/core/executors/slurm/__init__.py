"""The executor for Slurm's pools. It calls Slurm's own commands, and shares a disk with its jobs.

The reconciler calls `executor`, which takes its command lines from `commands`, a job's CPUs from
`cpus`, and the options that it must refuse from `conflicts`.
"""
