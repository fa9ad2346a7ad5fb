import os

import click


@click.command("bind", context_settings={"allow_interspersed_args": False})
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True)
def command(words: tuple[str, ...]) -> None:
    """Run one rank's command with one GPU, chosen by its rank.

    For example: mpirun -n 4 testyard bind -- python serve.py
    """
    from testyard.core.model.errors import UsageError
    from testyard.worker import gpus
    from testyard.worker.ranks import binding_rank

    env = dict(os.environ)
    try:
        rank = binding_rank(env)
        if gpus.VISIBLE in env:
            devices = [token.strip() for token in env[gpus.VISIBLE].split(",") if token.strip()]
        else:
            devices = [gpu.token for gpu in gpus.probe()]
            env.update(gpus.PCI_ORDER)
    except LookupError as error:
        raise UsageError(str(error), "Start it through torchrun, mpirun or srun.") from None
    except gpus.ProbeError as error:
        raise UsageError(str(error), f"Mend the driver, or set {gpus.VISIBLE}.") from None
    if not devices:
        raise UsageError("this process sees no GPU to bind to", "See: testyard gpus")
    env[gpus.VISIBLE] = devices[rank % len(devices)]
    try:
        os.execvpe(words[0], words, env)
    except OSError as error:
        raise UsageError(f"cannot start {words[0]}: {error.strerror}") from None
