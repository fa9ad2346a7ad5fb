"""The loops of polling. Each has a thread, so that slow git or a long list delays no command."""

import time
from collections.abc import Callable
from functools import partial

from testyard.bot.served import Served
from testyard.bot.server.polling.branches import BranchPoller
from testyard.bot.server.polling.comments import CommentPoller
from testyard.bot.server.polling.pulls import PullPoller


def polling_steps(served: Served, interval: float) -> dict[str, Callable[[], float]]:
    """By what they look for. Each returns the time until its next round."""
    looks = {
        "comments": CommentPoller(served).look,
        "pull requests": PullPoller(served).look,
        "branches": BranchPoller(served).look,
    }
    return {name: partial(_round, look, interval) for name, look in looks.items()}


def _round(look: Callable[[], None], interval: float) -> float:
    began = time.monotonic()
    look()
    # A forge that is slower than the interval still gets a rest.
    return max(interval - (time.monotonic() - began), interval / 2)
