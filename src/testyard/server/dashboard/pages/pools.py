"""What runs and what waits on each pool, and the nodes that are kept away from."""

from testyard.engine.nodes import avoided_nodes
from testyard.server.dashboard.activity import activity
from testyard.server.dashboard.visit import Page, Visit
from testyard.store.runs import Runs


def pools(visit: Visit) -> Page:
    avoided = avoided_nodes(Runs(visit.board.database))
    return Page("pools.html", {"activity": activity(visit.board), "avoided": avoided})
