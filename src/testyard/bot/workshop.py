"""Makes the tree that a pipeline tests, in a folder of its own, and plans from it."""

import contextlib
import posixpath
from collections.abc import Iterator
from datetime import UTC, datetime

from msgspec import structs

from testyard.bot.admission import admit
from testyard.bot.drops import Coverage, changed_options, coverage_of, drops
from testyard.bot.pipeline import Order, Pipeline, Tested
from testyard.bot.served import Served
from testyard.bot.triggers import check_flags
from testyard.core.config.catalog import Catalog
from testyard.core.engine.start import Origin
from testyard.core.model.errors import UsageError
from testyard.core.model.plan import Plan
from testyard.core.model.request import Request, Selection
from testyard.core.model.run import Purpose
from testyard.core.planning.selection import StageSelector
from testyard.core.store.runs import Alongside
from testyard.core.workspace.checkout import merge
from testyard.core.workspace.git import changed_paths, merge_base, patch_id, run_git
from testyard.core.workspace.project import Project


class Workshop:
    """Each step raises `UsageError` for what the change's author can put right."""

    def __init__(self, served: Served, pipeline: Pipeline) -> None:
        self._served = served
        self._pipeline = pipeline
        self._order = pipeline.order
        self._today = datetime.now(UTC).date()
        self._base: dict[str, Coverage] = {}
        self._base_catalog: Catalog | None = None

    @contextlib.contextmanager
    def tree(self) -> Iterator[Tested]:
        """The other steps work within this."""
        self._served.mirror.fetch(self._order.git_ref, self._order.head)
        base, self._starter = self._pinned_base(), self._served.starter
        commit = base if base and self._order.pull else self._order.head
        with self._starter.private_checkout(commit) as self._folder:
            yield self._merged(base)

    def _merged(self, base: str | None) -> Tested:
        order, mirror, folder = self._order, self._served.mirror, self._folder
        if order.pull:
            with contextlib.suppress(UsageError):  # a change must be able to mend a broken base
                catalog = self._read_catalog()
                self._base, self._base_catalog = coverage_of(catalog, self._today), catalog
            files = {one.stage.waivers for one in self._base.values()}
            merge(folder, order.head, {posixpath.normpath(file) for file in files if file})
            mirror.keep(folder, str(self._pipeline.id))
        elif base:  # A merge group holds those ahead of it in the queue, which may merge with it.
            base = merge_base(folder, base)
        commit, tree = run_git(folder, "rev-parse", "HEAD", "HEAD^{tree}").split()
        patch = patch_id(folder, base) if base and order.pull else None
        return Tested(base=base, commit=commit, tree=tree, patch=patch)

    def _pinned_base(self) -> str | None:
        order, served = self._order, self._served
        if order.purpose is Purpose.BRANCH:
            return None
        if not (base := served.forge.branch_head(order.branch)):
            raise UsageError(f"its base branch {order.branch} is gone")
        served.mirror.fetch(f"refs/heads/{order.branch}", base)
        return base

    def _read_catalog(self) -> Catalog:
        return self._starter.read_config(self._folder)

    def plan(self, tested: Tested) -> tuple[Plan, Tested]:
        order, served = self._order, self._served
        self._checkout = self._read_catalog().checkout
        self._starter.complete(self._folder, self._checkout)
        catalog = self._read_catalog()
        check_flags(catalog.triggers)
        changed = changed_paths(self._folder, tested.base) if tested.base else None
        lost = drops(self._base, coverage_of(catalog, self._today)) if self._base else ()
        if order.pull and tested.base and changed:
            lost += tuple(changed_options(served.mirror, tested.base, tested.commit, changed))
        if lost and not order.writer:
            message = "it changes what is tested, so a trigger does not start it"
            told = "\n".join(lost[:50])
            raise UsageError(message, f"{told}\nA writer who agrees can comment: /bot run")
        # A branch run is the baseline, so by default it takes nothing on trust.
        reuse = order.selection.reuse_test or order.purpose is not Purpose.BRANCH
        request = Request(selection=structs.replace(order.selection, reuse_test=reuse))
        baselines = self._starter.baselines(order.purpose is Purpose.BRANCH, order.branch)
        planned = self._starter.planner(catalog, request, baselines).plan(changed)
        plan = admit(planned, order, served, self._base)
        withdrawn = self._chosen_by_base(changed) - {
            one.name for one in planned.stages if one.whole
        }
        stages = tuple(one.name for one in catalog.stages)
        return plan, structs.replace(
            tested, drops=lost, stages=stages, withdrawn=tuple(sorted(withdrawn))
        )

    def _chosen_by_base(self, changed: list[str] | None) -> set[str]:
        """The stages that the base's config would have run for this change."""
        flags = self._order.selection
        if self._base_catalog is None or flags.can_narrow:
            return set()
        for selection in (flags, Selection()):  # the flags may name what only the change has
            with contextlib.suppress(UsageError):
                return set(
                    StageSelector(self._base_catalog, selection, changed, lambda _: []).select()
                )
        return set()

    def start(self, plan: Plan, tested: Tested, alongside: Alongside) -> None:
        order, source = self._order, Project(self._folder)
        is_branch = order.purpose is Purpose.BRANCH
        change = None if is_branch else _change_of(order)
        origin = Origin(order.purpose, trusted=is_branch, change=change, branch=order.branch)
        self._starter.start(plan, source, self._checkout, tested.base, origin, alongside)


def _change_of(order: Order) -> str:
    return f"pull {order.pull}" if order.pull else f"merge group {order.head}"
