"""The rows that a model was fitted to, with their weights and residuals."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymode.arrays import Floats, Ints, Mask, select_spaced_indices
from pymode.data.censoring import Censoring
from pymode.data.population import get_raw_weights
from pymode.data.response import ResponseUnits
from pymode.data.setup import create_sampling
from pymode.data.singletons import count_singleton_levels
from pymode.dependence.sampling import Independent
from pymode.formula.dataset import Dataset
from pymode.inference.estimate import Estimate, RowFit
from pymode.solver.irls import Problem
from pymode.solver.links import IDENTITY


@dataclass(frozen=True, eq=False)
class TrainingRows:
    """The fitted rows. Every member raises ValueError if they are not stored.

    Attributes
    ----------
    stored_rows, estimate, units
        As in `FittedModel`.
    """

    stored_rows: tuple[Dataset, RowFit] | None
    estimate: Estimate
    units: ResponseUnits

    def _get_stored_rows(self) -> tuple[Dataset, RowFit]:
        if self.stored_rows is None:
            raise ValueError(
                "This operation needs the fitted rows, but the result was saved with data=False "
                "or from a Dask frame. It still supports predictions at new data, the summary, "
                "coefficients and tests."
            )
        return self.stored_rows

    @property
    def data(self) -> Dataset:
        """The fitted rows."""
        data, _ = self._get_stored_rows()
        return data

    @property
    def row_fit(self) -> RowFit:
        """The fit at each row of `data`."""
        _, row_fit = self._get_stored_rows()
        return row_fit

    @cached_property
    def sampling(self) -> Independent:
        """The dependence between rows that the fit assumed."""
        return create_sampling(self.data, self.estimate.dependence)

    @cached_property
    def censoring(self) -> Censoring | None:
        """The model of the censoring weights; None if the fit has no such weights."""
        strata = self.row_fit.censoring_strata
        return None if strata is None else Censoring.from_dataset(self.data, strata)

    @cached_property
    def problem(self) -> Problem:
        """The solver's problem on the fitted rows, with residuals on the link's scale."""
        row_fit = self.row_fit
        return Problem(
            design_matrix=self.estimate.curve.model.build_design_matrix(self.data.model_frame),
            response=self._standardized_response,
            case_weights=row_fit.case_weights,
            penalty=row_fit.penalty,
            relative_scale=None if (row_fit.relative_scale == 1).all() else row_fit.relative_scale,
        )

    def to_response_scale(self, problem: Problem) -> Problem:
        """Convert a `problem` on the fitted rows to one with residuals on the response's scale."""
        if self.units.link == IDENTITY:
            return problem
        return self.units.to_response_problem(
            problem, self.data.response, self.data.model_frame, self.row_fit.working.fitted
        )

    @property
    def _standardized_response(self) -> Floats:
        return self.units.standardize_response(self.data.response, self.data.model_frame)

    @property
    def residuals(self) -> Floats:
        """The residuals from the curve, on the standardized scale."""
        return self._standardized_response - self.row_fit.working.fitted

    @property
    def is_singleton(self) -> Mask:
        """Marks the rows that were excluded as the only row in a level of a fixed effect."""
        masks = self.estimate.singletons.is_singleton if self.estimate.singletons else {}
        return count_singleton_levels(masks, self.data.model_frame) > 0

    @property
    def input_weights(self) -> Floats:
        """The unnormalized values of ``weights=``, with zero for singleton rows."""
        return get_raw_weights(self.data) * ~self.is_singleton

    @cached_property
    def outcome_weights(self) -> Floats:
        """Weights under which the uncensored rows, point masses included, represent the population.

        Right censoring has inverse-probability weights. Under any other censoring, rows with a
        one-sided interval get zero weight, unless all rows have one.
        """
        data = self.data
        bounds = data.bounds
        weights = data.compute_case_weights()
        if not bounds.is_exact.all():
            if bounds.is_right_censoring:
                weights = (self.censoring or Censoring.from_dataset(data)).compute_case_weights()
            elif not bounds.is_one_sided.all():
                weights = weights * ~bounds.is_one_sided
        return weights * ~self.is_singleton

    def select_spanning_rows(self, max_count: int, is_excluded: Mask) -> Ints:
        """Return the indices of rows at `max_count` evenly spaced ranks of the fitted values.

        The lowest and the highest are added. Rows with zero weight or `is_excluded` are skipped.
        """
        is_eligible = (self.row_fit.case_weights > 0) & ~is_excluded
        order = np.argsort(self.row_fit.working.fitted)
        order = order[is_eligible[order]]
        ranks = np.unique(np.r_[0, select_spaced_indices(len(order), max_count), len(order) - 1])
        return order[ranks]
