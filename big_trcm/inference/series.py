"""Columns that are time points in runs.

One autoregression whitens all rows. Rows still differ in their spectra, so each row's variance
is taken from its own residuals at the frequencies that the contrast occupies: see `spectrum`.
"""

from dataclasses import replace

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from scipy.ndimage import gaussian_filter1d

from big_trcm.inference.design import Design
from big_trcm.inference.estimator import Estimator, completed, summarize
from big_trcm.inference.learning import Learned
from big_trcm.inference.null import redundancy
from big_trcm.inference.spectrum import Spectrum
from big_trcm.inference.timing import Timing, learn_whitening

_MOST_COSINES = 48
# The contrast's spectrum is smoothed over about this many cosines. The narrow band needs the
# support of the rest of each row's spectrum, and learning that takes enough rows and volumes.
_NARROW, _WIDE = 4, 12
_FEWEST_ROWS, _FEWEST_DF = 50, 36
_NEGLIGIBLE = 1e-3


def learn_series(sample: np.ndarray, ordinary: Estimator, timing: Timing) -> Learned:
    baselines = np.eye(timing.runs.max() + 1)[timing.runs]
    design = _beside(ordinary.design, baselines)
    ordinary = Estimator.ordinary(design, ordinary.unit)
    sample = sample[summarize(sample, ordinary)["reason"] == 0]
    if not len(sample):
        return Learned(ordinary)
    residuals = design.residuals(completed(sample, ordinary)[0])
    residuals /= np.linalg.norm(residuals, axis=1, keepdims=True)
    whitening = learn_whitening(residuals, design, timing)
    tested = whitening @ design.direction / design.size
    white = Design.of(whitening @ design.nuisance, tested, design.name)

    pooling = len(sample) >= _FEWEST_ROWS and white.df >= _FEWEST_DF
    most = min(_MOST_COSINES, white.df // 3) if pooling else 2 * _MOST_COSINES
    # Baselines are left in the residuals only if the contrast is of the runs' levels.
    band = _scaled(white.residuals((whitening @ baselines).T), 1)
    if not band.any():
        band = _band(white, timing, _NARROW if pooling else _WIDE, most)
    vectors, weights = _principal_axes(band)
    axes = np.column_stack([white.basis, vectors])
    patterns = scipy.sparse.linalg.spsolve_triangular(whitening, axes).T
    spectrum, none = Spectrum.of(patterns, white.df * weights), np.zeros(len(weights))
    model = Estimator(white, ordinary.unit, ordinary.offsets, vectors, none, none, none, whitening)
    if pooling:
        rows = completed(sample, model)[0]
        coordinates = rows @ model.maps
        overlap = redundancy(coordinates[:, white.basis.shape[1] :])
        # Rows that share their noise share the band's error too.
        most_df = min(white.df - len(weights), spectrum.band_df * len(rows) / overlap)
        spectrum = spectrum.learned(rows, coordinates, most_df)
    return Learned(replace(model, spectrum=spectrum), efficiency=min(spectrum.df / white.df, 1))


def _beside(design: Design, baselines: np.ndarray) -> Design:
    """With those as further terms, unless they would absorb the contrast."""
    nuisance = np.column_stack([design.nuisance, baselines])
    try:
        return Design.of(nuisance, design.direction / design.size, design.name)
    except ValueError:
        return design


def _band(design: Design, timing: Timing, width: float, most: int) -> np.ndarray:
    """Residual directions like the tested one, as rows.

    Whatever recurs at the same moment of every run, such as a response that the design misses,
    does not average out of a contrast that also recurs. So the contrast's recurring part is
    compared with recurring cosines, and the remainder with cosines in single runs.
    """
    moments = timing.moments
    counts = np.bincount(moments)[moments]

    def recurring(series: np.ndarray) -> np.ndarray:
        return np.bincount(moments, series)[moments] / counts

    shared, members, parts = recurring(design.direction), timing.members, []
    share = float(shared @ shared)
    if share > _NEGLIGIBLE:
        everything = [np.arange(len(moments))]
        count = max(round(most * share), most // 4)
        cosines = _cosines(shared / np.sqrt(counts), moments, everything, width, count)
        parts.append((share, cosines / np.sqrt(counts)))
    if share < 1 - _NEGLIGIBLE:
        count = max(round(most * (1 - share)), most // 4)
        own_width = max(_WIDE / len(members), 1) if len(members) > 3 else width
        cosines = _cosines(design.direction - shared, moments, members, own_width, count)
        parts.append((1 - share, cosines - [recurring(cosine) for cosine in cosines]))
    band = np.vstack([_scaled(design.residuals(cosines), size) for size, cosines in parts])
    if not band.any():  # The design has taken every frequency near the contrast's.
        band = design.residuals(np.random.default_rng(0).normal(size=(most, len(moments))))
    return band


def _principal_axes(band: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Orthonormal columns, and their shares of the band's energy."""
    levels, axes = np.linalg.eigh(band @ band.T)
    useful = levels > 1e-4 * levels[-1]
    levels, axes = levels[useful], axes[:, useful]
    return band.T @ axes / np.sqrt(levels), levels / levels.sum()


def _scaled(cosines: np.ndarray, energy: float) -> np.ndarray:
    left = np.linalg.norm(cosines)
    return cosines * (np.sqrt(energy) / left if left > 1e-6 else 0)


def _cosines(
    direction: np.ndarray, moments: np.ndarray, members: list[np.ndarray], width: float, most: int
) -> np.ndarray:
    """Cosines over each group of members, as rows, with the direction's smoothed amplitudes."""
    places = [moments[at] - moments[at].min() for at in members]
    powers = []
    for at, place in zip(members, places, strict=True):
        padded = np.bincount(place, direction[at])
        power = np.abs(np.fft.rfft(padded, 2 * len(padded))[:-1]) ** 2 / len(padded)
        powers.append(gaussian_filter1d(power, width, mode="mirror"))
    groups = np.repeat(np.arange(len(members)), [len(power) for power in powers])
    frequencies = np.concatenate([np.arange(len(power)) / len(power) for power in powers])
    order = np.argsort(frequencies, kind="stable")
    shares = np.concatenate(powers)[order] / sum(map(np.sum, powers))
    # Drawn in proportion to power, so that the few that are kept span the whole spectrum.
    threshold = 1 / most
    for _ in range(20):
        threshold *= np.minimum(shares / threshold, 1).sum() / min(most, len(shares))
    steps = np.floor(np.cumsum(np.minimum(shares / threshold, 1)) + 0.5)
    chosen = np.diff(steps, prepend=0) > 0
    cosines = np.zeros((chosen.sum(), len(direction)))
    for cosine, index, share in zip(cosines, order[chosen], shares[chosen], strict=True):
        at, place = members[groups[index]], places[groups[index]]
        wave = np.cos(np.pi * frequencies[index] * (place + 0.5))
        cosine[at] = wave * np.sqrt(max(share, threshold) / (place.max() + 1))
    return cosines
