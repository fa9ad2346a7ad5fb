"""Finds pushes and the merge queue's entries by asking git, which costs none of the quota."""

import re

from msgspec import structs

from testyard.bot.lifecycle import ACTIVE
from testyard.bot.served import Served
from testyard.bot.server.polling.found import deliver
from testyard.bot.server.polling.pulls import ask_after, seen_open
from testyard.bot.store import pipelines, sightings
from testyard.bot.store.sightings import SeenBranch
from testyard.bot.triggers import Triggers
from testyard.core.model.run import Purpose
from testyard.forge.transport import Reserve
from testyard.forge.values import BranchPushed, MergeGroupChanged

_QUEUED = re.compile(r"gh-readonly-queue/(.+)/pr-\d+-[0-9a-f]{40,64}")
Tips = dict[str, str]  # by branch


class BranchPoller:
    def __init__(self, served: Served) -> None:
        self._served = served
        self._name = served.forge.address.name
        self._triggers = Triggers(served)
        self._branches: set[str] = set()  # these two: what the last round saw
        self._groups = self._groups_under_test()

    def look(self) -> None:
        served = self._served
        served.forge.leave(Reserve.STATUSES)
        default = served.forge.repository().default_branch
        with served.database.read() as connection:
            known = sightings.load_all(connection, served.key, SeenBranch)
        tips = served.mirror.remote_tips()
        self._follow_queue(tips)
        self._follow_pushes(tips, known, default)
        if gone := self._branches - tips.keys():  # a forge gives their pull requests another base
            ask_after(served, (n for n, seen in seen_open(served).items() if seen.base_ref in gone))
        self._branches = set(tips)
        self._triggers.keep_schedules(default, tips)

    def _follow_pushes(self, tips: Tips, known: dict[str, SeenBranch], default: str) -> None:
        """An event costs requests, so a push that can start nothing is only noted."""
        served = self._served
        moved = [
            branch
            for branch, tip in tips.items()
            if known.get(branch, SeenBranch()).sha != tip and not _QUEUED.fullmatch(branch)
        ]
        if not moved:
            return
        triggers = self._triggers.at(default, tips.get(default), "push")
        covered = {branch for branch in moved if any(one.covers(branch) for one in triggers)}
        deliver(served, [BranchPushed(self._name, one, tips[one], "") for one in sorted(covered)])
        with served.database.write() as connection:
            now = sightings.load_some(connection, served.key, SeenBranch, moved)
            for branch in set(moved) - covered:
                if now.get(branch) == known.get(branch):  # or a webhook has told of a later tip
                    sightings.save(connection, served.key, branch, SeenBranch(tips[branch]))

    def _follow_queue(self, tips: Tips) -> None:
        groups = {
            tip: self._group(tip, f"refs/heads/{branch}", found[1])
            for branch, tip in tips.items()
            if self._served.forge.address.kind == "github" and (found := _QUEUED.fullmatch(branch))
        }
        came = [group for tip, group in groups.items() if tip not in self._groups]
        left = [group for tip, group in self._groups.items() if tip not in groups]
        deliver(self._served, came + [structs.replace(one, is_waiting=False) for one in left])
        self._groups = groups

    def _groups_under_test(self) -> dict[str, MergeGroupChanged]:
        """They may have left the queue while the server was down."""
        served = self._served
        with served.database.read() as connection:
            which = {"repository": served.key, "purpose": Purpose.MERGE_GROUP}
            orders = [one.order for one in pipelines.find(connection, ACTIVE, **which)]
        return {one.head: self._group(one.head, one.git_ref, one.branch) for one in orders}

    def _group(self, head: str, git_ref: str, base: str) -> MergeGroupChanged:
        return MergeGroupChanged(
            repository=self._name, is_waiting=True, head_sha=head, git_ref=git_ref, base_ref=base
        )
