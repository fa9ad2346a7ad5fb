"""What samples say about where a series steps, if it does.

The samples before the step share one level and the rest another. Both levels and the kind of noise
are unknown, and are summed over on a grid. Here higher is always worse.
"""

from dataclasses import dataclass

import numpy as np

from testyard.slowdowns.statistics.scale import Floats

LEAST_STEP = 0.03
USUAL_NOISE = 0.03


class StudentModel:
    """Student-t on log values. Some samples stray far, as on a fleet of unlike machines."""

    # Each kind of noise has a scale, a share of strays and a weight.
    _SCALES = np.r_[np.geomspace(0.004, 0.512, 8), 0.01, 0.025, 0.06]
    _STRAYS = np.r_[np.full(8, 0.03), np.full(3, 0.4)]
    _WEIGHTS = np.r_[np.ones(8), np.full(3, 0.15)]
    _STRAY_SCALE = 0.35
    _WILD = 0.001  # a density that no sample falls below, however far off

    def __init__(self, values: Floats, noise: float | None, expected_step: float | None) -> None:
        usual, doubt = (USUAL_NOISE, 1.0) if noise is None else (max(noise, 0.008), 0.6)
        likely = _bell(np.log(self._SCALES / usual) / doubt) + 0.01
        self.noises = _normalised(likely * self._WEIGHTS)
        self._levels = self._grid(values)
        widths = np.gradient(self._levels)
        gaps = self._levels - self._levels[:, None]
        least = min(LEAST_STEP, max((expected_step or np.inf) / 2, 0.007))
        sizes = np.maximum(gaps, least)
        # Most steps are between a tenth and threefold, and history knows this one's size.
        density = _bell(np.log(sizes / 0.35) / 1.2) / 1.2
        if expected_step:
            density = 0.3 * density + 0.7 * _bell(np.log(sizes / expected_step) / 0.4) / 0.4
        self.flat = widths[None]
        self.step = ((gaps >= least) * density / sizes * widths * widths[:, None])[None]

    @staticmethod
    def _grid(values: Floats) -> Floats:
        """Fine near the samples, and coarser with the distance from them."""
        parts = []
        for spacing in (1 / 256, 1 / 64, 1 / 16, 1 / 4):
            near = np.unique(np.round(values / spacing))
            parts.append(((near[:, None] + np.arange(-3, 4)) * spacing).ravel())
        return np.unique(np.concatenate(parts))

    def log_likelihood(self, values: Floats) -> Floats:
        distances, strays = values[:, None, None] - self._levels, self._STRAYS[:, None]
        near = _student(distances, self._SCALES[:, None])
        far = _student(distances, np.array(self._STRAY_SCALE))
        return np.asarray(np.log((1 - strays) * near + strays * far + self._WILD))


class BernoulliModel:
    """Bernoulli. The levels are failure rates, and the kind of noise is the bad side's rate."""

    _RATES = np.array([0.002, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9, 0.998])

    def __init__(self) -> None:
        rates = self._RATES
        self.noises = np.array([0.25, 0.02, 0.04, 0.06, 0.06, 0.06, 0.04, 0.04, 0.43])
        self.flat = np.eye(len(rates))
        before = np.where(rates < 0.01, 0.9, 0.025) * (rates <= rates[:, None] / 3)
        self.step = before[:, :, None] * self.flat[:, None, :]

    def log_likelihood(self, values: Floats) -> Floats:
        return np.log(np.where(values[:, None, None] > 0.5, self._RATES, 1 - self._RATES))


# Each has three priors: `noises` of each kind of noise, `flat` [noise, level] without a step, and
# `step` [noise, level before, level after] with one. `log_likelihood` is [sample, noise, level].
NoiseModel = StudentModel | BernoulliModel


@dataclass(frozen=True)
class Posterior:
    worse: float  # the probability that the later samples are worse
    same: float
    better: float
    culprits: Floats  # by position: that it is the first worse one, if one is
    noises: Floats


def posterior_of(
    model: NoiseModel,
    positions: Floats,
    values: Floats,
    prior: Floats,
    noises: Floats | None = None,
) -> Posterior:
    """`prior` gives each position's chance to be the first worse one. That of 0 is 0."""
    order = np.argsort(positions, kind="stable")
    each = model.log_likelihood(values[order])
    sums = np.concatenate([np.zeros((1, *each.shape[1:])), each.cumsum(axis=0)])
    # Positions with no sample between them share their likelihood.
    earlier = np.searchsorted(positions[order], np.arange(len(prior)))
    cuts, cut_of = np.unique(earlier, return_inverse=True)
    first, first_log = _scaled(sums[cuts])
    second, second_log = _scaled(sums[-1] - sums[cuts])
    whole, whole_log = _scaled(sums[-1:])
    noises = model.noises if noises is None else noises
    top = max((first_log + second_log).max(), whole_log.max())
    weights = noises[:, None] * np.exp(first_log + second_log - top)  # [noise, cut]
    worse = ((first @ model.step) * second).sum(axis=2) * weights + 1e-300
    better = ((second @ model.step) * first).sum(axis=2) * weights
    same = (whole[:, 0] * model.flat).sum(axis=1) * noises * np.exp(whole_log[:, 0] - top)
    cut_prior = np.bincount(cut_of, prior)
    # Good and bad are seldom the wrong way round.
    by_noise = np.array([worse @ cut_prior, same, better @ cut_prior / 10])
    chances = _normalised(by_noise.sum(axis=1)).tolist()
    return Posterior(
        worse=chances[0],
        same=chances[1],
        better=chances[2],
        culprits=_normalised(worse.sum(axis=0)[cut_of] * prior),
        noises=_normalised(by_noise.sum(axis=0)),
    )


def _scaled(log_likelihoods: Floats) -> tuple[Floats, Floats]:
    """[cut, noise, level] as [noise, cut, level] with a peak of 1, and the peaks' logarithms."""
    turned = log_likelihoods.swapaxes(0, 1)
    peaks = turned.max(axis=2)
    return np.exp(turned - peaks[:, :, None]), peaks


def _student(distances: Floats, scales: Floats) -> Floats:
    """The density, with three degrees of freedom."""
    return np.asarray(2 / (np.pi * np.sqrt(3) * scales) / (1 + (distances / scales) ** 2 / 3) ** 2)


def _bell(distances: Floats) -> Floats:
    return np.asarray(np.exp(-(distances**2) / 2) / np.sqrt(2 * np.pi))


def _normalised(weights: Floats) -> Floats:
    return np.asarray(weights / weights.sum())
