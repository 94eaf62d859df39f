"""The inputs from which a smooth term is constructed."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from pymode.arrays import Floats, Ints, select_spaced_indices
from pymode.formula.design import Design
from pymode.formula.parsed_formula import SmoothSpec
from pymode.options import Options
from pymode.terms.base import TrainingData, compute_by_multiplier, get_option_entry
from pymode.terms.warp import Warp

SUMMARY_ROWS = 5_000  # size of the subsample that describes the distribution of a predictor


class SmoothRequest(NamedTuple):
    """The inputs of one smooth term.

    Attributes
    ----------
    call : Call
        The call in the formula, such as ``s(x, by=g)``.
    label : str
        The term's label: that of `call`, followed by any level.
    level : int or None
        The level of a ``by=`` factor to which the term applies.
    row_order : ndarray of int
        The training rows at which the term is nonzero, in the order of `training`.
    training : TrainingData
    design : Design
        Describes each predictor, and evaluates the keyword arguments of `call`.
    options : Options
        The arguments of `modereg`.
    """

    call: SmoothSpec
    label: str
    level: int | None
    row_order: Ints
    training: TrainingData
    design: Design
    options: Options

    @property
    def points(self) -> Floats:
        """The predictors at up to `SUMMARY_ROWS` of the term's rows."""
        row_indices = self.row_order[select_spaced_indices(len(self.row_order), SUMMARY_ROWS)]
        return self.training.model_frame.take(row_indices).compute_coordinates(self.call.predictors)

    @property
    def has_one_numeric_predictor(self) -> bool:
        """Whether the term has one numeric predictor. In a noise model, a polynomial is one."""
        factors = [self.design.factors[code] for code in self.call.predictors]
        if len(factors) > 1 or factors[0].levels:
            return False
        return factors[0].column_count == 1 or (
            factors[0].is_polynomial and self.training.is_noise_model
        )

    def require_numeric_predictor(self, subject: str) -> Floats:
        """Return the term's one numeric predictor at its rows, or raise ValueError.

        `subject` names, in the error message, the option that requires such a predictor.
        """
        if not self.has_one_numeric_predictor:
            raise ValueError(
                f"{subject} takes one numeric predictor, which {self.call.label} does not have. "
                "Write s(x) + s(z), or te(x, z) for a surface."
            )
        return self.training.model_frame.compute_coordinates(self.call.predictors)[
            self.row_order, 0
        ]

    def fit_warps(self, shrink_gaps: bool = True) -> list[Warp]:
        """Return a `Warp` for each column of `points`, which covers its range over all rows."""
        columns = self.training.model_frame.compute_coordinates(self.call.predictors).T
        # In the tails, the noise's scale grows as a power of the distance, so that its log is
        # linear in the log of the distance.
        log_tails = self.training.is_noise_model
        warps = []
        for column, subsample in zip(columns, self.points.T, strict=True):
            values = column[self.row_order]
            extremes = [values.min(), values.max()] if len(values) > SUMMARY_ROWS else []
            warp = Warp.from_values(
                np.r_[extremes, subsample], shrink_gaps=shrink_gaps, log_tails=log_tails
            )
            warps.append(warp)
        return warps

    def get_option(self, name: str) -> Any:
        """Return the keyword argument `name` of the call, or else of `modereg`; None if unset.

        A dict by term gives its entry for this term. A dict of lengthscales by predictor is
        returned whole.
        """
        value = self.design.get_option_values(self.call).get(name)
        if value is None:
            value = getattr(self.options, name, None)
        is_by_predictor = (
            name == "lengthscale"
            and isinstance(value, Mapping)
            and any(get_option_entry(value, [code]) is not None for code in self.call.predictors)
        )
        fallback = value if is_by_predictor else None
        return get_option_entry(value, [self.label, self.call.label], fallback)


def iter_requests(
    call: SmoothSpec, design: Design, training: TrainingData, options: Options
) -> Iterator[SmoothRequest]:
    """Yield a request for each level of the ``by=`` factor of `call`, or else a single one."""
    labels: dict[int | None, str] = {None: call.label}
    if call.by:
        by_factor = design.factors[call.by]
        if by_factor.levels is None and by_factor.column_count > 1:
            raise ValueError(
                f"by= in {call.label} must be one numeric column or a factor; {call.by} has "
                f"{by_factor.column_count} columns."
            )
        if by_factor.levels:
            labels = {level: f"{call.label}[{name}]" for level, name in enumerate(by_factor.levels)}
    for level, label in labels.items():
        multiplier = compute_by_multiplier(training.model_frame, call.by, level)
        yield SmoothRequest(
            call=call,
            label=label,
            level=level,
            row_order=select_nonzero_rows(training.row_order, multiplier),
            training=training,
            design=design,
            options=options,
        )


def select_nonzero_rows(row_order: Ints, multiplier: Floats | None) -> Ints:
    """Return the rows in `row_order` whose `multiplier` is nonzero; all of them if none is."""
    if multiplier is None or not multiplier[row_order].any():
        return row_order
    return row_order[multiplier[row_order] != 0]
