"""One rule that turns a measure, taken once for each seed, into a verdict."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

COLUMNS = ("Claim", "Measured: median [range] over seeds", "Needs", "Verdict")


class Finding(NamedTuple):
    claim: str
    measured: str
    needs: str
    verdict: str


def judge(
    claim: str,
    measure: str,
    values: ArrayLike,
    *,
    at_least: float = -np.inf,
    at_most: float = np.inf,
    spec: str = ".1f",
) -> Finding:
    """Supported if every seed meets the threshold, not supported if none does, else mixed.

    A measure that some seed could not give (NaN) leaves the claim undecided.
    """
    values = np.asarray(values, float)
    holds = (at_least <= values) & (values <= at_most)
    if np.isnan(values).any():
        verdict = "undecided"
    else:
        verdict = "supported" if holds.all() else "mixed" if holds.any() else "not supported"
    needs = f">= {at_least:g}" if np.isfinite(at_least) else f"<= {at_most:g}"
    return Finding(claim, f"{measure}: {spread(values, spec)}", needs, verdict)


def ratio(a: ArrayLike, b: ArrayLike) -> np.ndarray:
    """Divides quietly: infinity and NaN are results here, for runs that failed."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(a, float) / np.asarray(b, float)


def spread(values: ArrayLike, spec: str, infinite: str = "inf") -> str:
    """Formats the values of all seeds as "median [lowest, highest]"."""
    values = np.asarray(values, float)
    if np.isnan(values).any():
        return "-"
    median, low, high = (
        infinite if np.isinf(value) else format(value, spec)
        for value in (np.median(values), values.min(), values.max())
    )
    return median if low == high else f"{median} [{low}, {high}]"
