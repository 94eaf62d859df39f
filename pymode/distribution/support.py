"""The values that a response can take, and the interval of the latent response behind each."""

from typing import NamedTuple

import numpy as np

from pymode.arrays import Floats

POSITION_TOLERANCE = 1e-6  # in steps; values that differ by less are equal
MAX_ADJACENT_DISTANCE = 1.5  # in steps; separates adjacent values of a lattice from all others


class Lattice(NamedTuple):
    """The values to which a response is rounded: one for each integer position.

    `values` are known at `positions`, and interpolated between them. Beyond them they continue by
    `step`. Storing the observed values makes a prediction exactly equal to one of them.
    """

    values: Floats
    positions: Floats
    step: float

    def get_positions(self, values: Floats) -> Floats:
        """Return the fractional position of each of `values`."""
        inside = values.clip(self.values[0], self.values[-1])
        return np.interp(inside, self.values, self.positions) + (values - inside) / self.step

    def get_values(self, positions: Floats) -> Floats:
        """Return the value at each of some fractional `positions`."""
        inside = positions.clip(self.positions[0], self.positions[-1])
        return np.interp(inside, self.positions, self.values) + (positions - inside) * self.step

    def round_values(self, values: Floats, offset: Floats | float = 0.0) -> Floats:
        """Return the value `offset` positions from the one that is nearest to each of `values`."""
        return self.get_values(np.rint(self.get_positions(values)) + offset)

    def round_cut(self, values: Floats) -> Floats:
        """Return the latent value under which a rounded response is at most each of `values`."""
        return self.get_values(np.floor(self.get_positions(values) + POSITION_TOLERANCE) + 0.5)


class Support(NamedTuple):
    """How a continuous latent response is observed.

    Attributes
    ----------
    lattice
        The values to which it is rounded, if there are any.
    is_rounded
        Whether rounding is so coarse, relative to the noise, that each row is an interval.
    is_discrete
        Whether predictions are values of the lattice.
    floor, cap
        The limits at which the latent response is clipped.
    is_truncated
        Whether the floor instead truncates the latent response, as 0 does a duration. It then has
        no probability.
    inflated
        The values that have a point mass, in addition to their latent probability.
    piles
        The values that results report as point masses, from the most frequent down.
    """

    lattice: Lattice | None = None
    is_rounded: bool = False
    is_discrete: bool = False
    floor: float = -np.inf
    cap: float = np.inf
    is_truncated: bool = False
    inflated: tuple[float, ...] = ()
    piles: tuple[float, ...] = ()

    @property
    def limits(self) -> tuple[float, ...]:
        """Those of the floor and the cap that are finite."""
        return tuple(limit for limit in (self.floor, self.cap) if np.isfinite(limit))

    def clip_values(self, values: Floats) -> Floats:
        """Clip `values` to the floor and the cap."""
        return values.clip(self.floor, self.cap)

    def to_observed(self, latent: Floats) -> Floats:
        """Convert `latent` values to predictions: round them if discrete, and clip them."""
        if self.lattice and self.is_discrete:
            latent = self.lattice.round_values(latent)
        return self.clip_values(latent)

    def compute_inner_range(self) -> tuple[float, float]:
        """Return the ends of the latent interval between the cells of the floor and the cap."""
        lower_ends, upper_ends = self.compute_cells(np.array([self.floor, self.cap]))
        return upper_ends[0], lower_ends[1]

    def compute_cells(self, values: Floats) -> Floats:
        """Return the ends of the latent interval that is observed as each value, (2, ...)."""
        values = self.clip_values(values)
        lower = values
        upper = values
        if self.lattice:
            lower = self.lattice.round_values(values, offset=-0.5)
            upper = self.lattice.round_values(values, offset=0.5)
        if self.is_truncated and not self.is_rounded:
            upper = np.where(values <= self.floor, values, upper)
        return np.array(
            [
                np.where(values <= self.floor, -np.inf, lower),
                np.where(values >= self.cap, np.inf, upper),
            ]
        )
