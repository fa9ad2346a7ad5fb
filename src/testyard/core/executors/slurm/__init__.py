"""The Slurm executor. It calls Slurm's own commands, and shares a disk with its jobs."""
