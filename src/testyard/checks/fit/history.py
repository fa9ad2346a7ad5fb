"""What measurements say against the lists and the declarations."""

from collections import defaultdict
from collections.abc import Iterator

from testyard.checks.fit.subjects import Subjects
from testyard.checks.lists.wording import some_of
from testyard.core.config.hooks import HistoryOf
from testyard.core.model.diagnostic import Diagnostic, Level
from testyard.core.model.errors import Source
from testyard.core.model.roots import in_project
from testyard.core.model.stage import hardware_of
from testyard.core.model.units import MIB, format_size
from testyard.features import features_of
from testyard.fit.assessment import Fit
from testyard.fit.measured import Measurements
from testyard.fit.packing import fullest

_DRIFT = 1.5
_NOISE = 1024 * MIB  # a CUDA context alone takes hundreds of MiB


def shortages(subjects: Subjects, measurements: Measurements) -> Iterator[Diagnostic]:
    stages: dict[tuple[Source, str, str], list[str]] = defaultdict(list)
    for listing in subjects.listings.stages:
        stage = listing.stage
        for test, why in measurements.warnings(stage).items():
            for one in subjects.listed(in_project(test, stage.root_of_test(test))):
                if one.listing is listing and not one.is_waived and not one.misfit:
                    stages[one.entry.source, test, why].append(stage.name)
    for (source, test, why), names in stages.items():
        message = f"{test} may not fit on {some_of(names)}: {why}. It still runs there "
        message += "until a [[requirement]] gives its memory"
        yield Diagnostic("may-not-fit", Level.WARNING, source, message)


def drifts(
    subjects: Subjects, measurements: Measurements, history_of: HistoryOf
) -> Iterator[Diagnostic]:
    """Only for `memory`, since a model's weights are a lower bound and not a claim."""
    catalog = subjects.catalog
    for requirement in features_of(catalog).requirements.all:
        declared = requirement.workers and all("memory" in one for one in requirement.workers)
        if not declared or requirement.serving_config:
            continue
        workers = features_of(catalog).requirements.demand(requirement).workers
        seen = []
        for listing in subjects.listings.stages:
            number = listing.fit.gpus.count
            if not number or listing.fit.assessment(requirement).verdict is Fit.CANNOT_FIT:
                continue
            hardware = hardware_of(listing.stage, catalog.pool(listing.stage))
            expected = fullest(workers, number)
            seen += [
                (max(peak.samples_mib) * MIB, expected, test, hardware)
                for test, peak in history_of(hardware).peaks.items()
                if requirement in features_of(catalog).requirements.covering(test)
                if not measurements.fills_its_gpu(test)
            ]
        if not seen:
            continue
        # The greediest test is the one that the declaration must be right for.
        used, expected, test, hardware = max(seen, key=lambda one: one[0] / max(1, one[1]))
        if max(used, expected) > max(_DRIFT * min(used, expected), min(used, expected) + _NOISE):
            message = f"this declares {format_size(expected)} on the fullest GPU, but {test} "
            message += f"peaked at {format_size(used)} on {hardware}"
            yield Diagnostic("requirement-drift", Level.WARNING, requirement.source, message)
