"""What runs and what waits on each pool, and the nodes that are kept away from."""

from testyard.core.engine.reconciler import avoided_nodes
from testyard.core.store.runs import Runs
from testyard.dashboard.activity import activity
from testyard.dashboard.visit import Page, Visit


def pools(visit: Visit) -> Page:
    avoided = avoided_nodes(Runs(visit.board.database))
    return Page("pools.html", {"activity": activity(visit.board), "avoided": avoided})
