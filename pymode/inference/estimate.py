"""The records that a fit produces. Only `RowFit` grows with the number of rows."""

from dataclasses import dataclass
from typing import NamedTuple

from pymode.arrays import Floats, Ints, Mask
from pymode.estimation.kernel_fit.result import CorrectionSummary
from pymode.inference.covariance import Covariance, TermTest
from pymode.inference.estimable import Inestimable
from pymode.inference.singleton_effects import SingletonEffects
from pymode.noise.outcomes import Outcomes
from pymode.noise.scale import ScaleModel
from pymode.solver.penalties import Penalty
from pymode.solver.working_response import WorkingResponse
from pymode.terms.model import AdditiveModel


class Curve(NamedTuple):
    """The linear predictor of the mode without any offset, ``center + scale * X @ coef``.

    The scale of ``X @ coef`` is called the standardized scale. The other arrays of a fit are on it.

    Attributes
    ----------
    model
        The terms, which build the design matrix X.
    coef : ndarray of shape (columns,)
        The coefficients of X.
    center, scale
        The location and the scale that standardize the response, on the link's scale.
    slope
        The derivative of the inverse link at a typical row.
    """

    model: AdditiveModel
    coef: Floats
    center: float
    scale: float
    slope: float = 1.0

    def to_params(self) -> tuple[Floats, Floats]:
        """Return A and b such that ``A @ coef + b`` are the linear terms' coefficients."""
        return (
            self.scale * self.model.build_params_mapping(),
            self.center * self.model.unpenalized_term.constant_coef,
        )


@dataclass(frozen=True)
class RowFit:
    """The fit at each row, which resampling and diagnostics need.

    Attributes
    ----------
    case_weights : ndarray of shape (rows,)
        They sum to 1, and include the censoring weights and the screening.
    penalty, penalized_coef
        The penalty, and the coefficients in the parameterization that it acts on.
    working
        The weighted least-squares problem that approximates the fit.
    relative_scale : ndarray of shape (rows,)
        The ratio of the row's scale, and so of its bandwidth, to that of a typical row.
    loo_shift : ndarray of shape (rows,)
        The leave-one-out residual minus the residual, to first order.
    is_screened : ndarray of shape (rows,)
        Marks the high-leverage outliers, which were given zero weight.
    dual_coefs
        Each smooth term's kernel coefficients in the response's units, if the penalty is on them.
    censoring_strata
        Each row's stratum for the censoring weights; None if the fit has no such weights.
    censored_by
        The names of the variables that define those strata.
    """

    case_weights: Floats
    penalty: Penalty
    penalized_coef: Floats
    working: WorkingResponse
    relative_scale: Floats
    loo_shift: Floats
    is_screened: Mask
    dual_coefs: list[Floats]
    censoring_strata: Ints | None
    censored_by: list[str]


@dataclass(frozen=True)
class Estimate:
    """A fitted curve, its uncertainty and the diagnostics of the fit.

    Attributes
    ----------
    curve, covariance
        The fitted mode, and the covariance of its coefficients.
    term_tests
        A test for each random effect and then each smooth term, in the model's order.
    bandwidth
        The modal kernel's bandwidth at a typical row, on the standardized scale.
    correction
        The summary of the bias correction; None without ``debias``.
    edf
        The effective degrees of freedom of the curve.
    converged
        Whether the estimator's iterations met their tolerance.
    is_bandwidth_at_boundary
        Whether the selected bandwidth is at an end of the range that was searched.
    dependence
        "markov" if the rows were treated as a time series, and otherwise "none".
    spread_formula
        The text of ``spread=``.
    has_duplicate_rows
        Whether identical rows were merged into one row of larger weight.
    dispersion
        The variance of the score per unit of working weight. Divided by a random effect's penalty
        weight, it is the variance of that effect's coefficients.
    outcomes
        The conditional distribution, if the likelihood was fitted.
    scale_model
        The model of the peak scale, if a kernel fit was given ``spread=``.
    inestimable
        The predictions that the fitted rows do not identify; None if they identify all.
    singletons
        The effects of fixed-effect levels whose only row was excluded from the fit.
    """

    curve: Curve
    covariance: Covariance
    term_tests: list[TermTest]
    bandwidth: float
    correction: CorrectionSummary | None
    edf: float
    converged: bool
    is_bandwidth_at_boundary: bool
    dependence: str
    spread_formula: str = "auto"
    has_duplicate_rows: bool = False
    dispersion: float = 0.0
    outcomes: Outcomes | None = None
    scale_model: ScaleModel | None = None
    inestimable: Inestimable | None = None
    singletons: SingletonEffects | None = None
