"""The public entry points: `modereg`, `multimodereg` and `load`."""

import os
from typing import Any

from pymode.formula.dataset import prepare_dataset
from pymode.formula.scope import get_caller_variables
from pymode.inference.arguments import fit_formula
from pymode.io.archive import read_state
from pymode.multimodal.cells import fit_cells
from pymode.options import MISSING_POLICIES, Options, require_choice
from pymode.results.modal import ModalResults
from pymode.results.multimodal import MultiModalResults
from pymode.runtime import run_job
from pymode.terms.registry import get_formula_functions


def modereg(
    formula: str,
    data: Any,
    *,
    kernel: Any = None,
    link: str = "identity",
    modal_kernel: str = "gaussian",
    bandwidth: float | str = "auto",
    lengthscale: Any = None,
    lam: Any = None,
    debias: bool | None = None,
    penalty: str = "rkhs",
    spread: str = "auto",
    skew: str = "auto",
    response_type: str = "auto",
    limits: str | tuple[float | None, float | None] = "auto",
    offset: Any = None,
    weights: Any = None,
    groups: Any = None,
    time: Any = None,
    event: Any = None,
    censoring_strata: Any = None,
    dependence: str = "auto",
    missing: str = "drop",
    max_rank: int | None = None,
    seed: int = 0,
    n_jobs: int = 1,
    progress: bool = True,
) -> ModalResults:
    """Estimate the most likely value of a response, given its predictors.

    Hyperparameters that are passed are held fixed, and all others are tuned.

    Parameters
    ----------
    formula : str
        An R-style formula. Each ``s()``, ``te()`` or ``ti()`` is a smooth term, ``(1 | g)``
        is a random effect, and factors after a final ``|`` are fixed effects. Other terms are
        linear. The left side may be ``Surv()``, as in R.
    data : DataFrame or dict
        A pandas, polars or Dask frame, an Arrow table, or a dict of arrays.
    kernel : str, callable or dict, optional
        The kernel on the predictors: "spline", "linear", "gaussian", "matern32", "matern52",
        "laplacian", "polynomial", or ``k(A, B)`` on two 2-D arrays; a dict is by term. If the
        formula has no ``s()``, any kernel but "linear" makes the right side one kernel term. By
        default ``s(x)`` is a spline; it is Gaussian with several predictors, without `debias`, or
        given `lengthscale`, `lam` or another `penalty`.
    link : {"identity", "log", "logit"}
        The function of the mode that equals the sum of the terms. The mode is that of the
        untransformed response. Values at an end of the link's range, such as zeros, are modeled as
        a point mass; see `ModalResults.pile`.
    modal_kernel : {"gaussian", "epanechnikov", "quartic", "triangular", "uniform"}
        The kernel on the residuals.
    bandwidth : float or {"auto", "ccv", "plugin", "theory"}
        The modal kernel's width at a typical row, in the response's units, or a rule for it.
    lengthscale : float or dict, optional
        The width of the kernel on the predictors, in their units; a dict is by predictor.
    lam : float or dict, optional
        The weight of the penalty; a dict is by term.
    debias : bool, optional
        Fit the whole conditional distribution, correct the smoothing bias, and resist outliers of
        high leverage. By default, only with ``bandwidth="auto"``. Without it, the fit is the exact
        minimizer of the kernel objective.
    penalty : {"rkhs", "l2", "l1"}
        The squared kernel norm, or a norm of the kernel coefficients. In a linear model "rkhs"
        penalizes nothing, and the other two penalize the standardized slopes.
    spread : str
        A one-sided formula for the log of the noise's width, which the bandwidth follows: such as
        ``"~ s(x) + g"``, or ``"~ 1"`` for one width. "auto" uses the terms of `formula`, shrunk
        by marginal likelihood, or one width without `debias`.
    skew : str
        A one-sided formula for the shape of the noise: the peak's skew, and the weight and location
        of any outliers. "auto" uses the terms of `formula`, shrunk by marginal likelihood.
        ``"~ 1"`` declares one shape for all rows, which narrows the intervals of slopes.
    response_type : {"auto", "continuous", "discrete"}
        Whether a prediction is a value that the response can take. "auto" is discrete for ordered
        categories, booleans, and rounded responses whose most likely value typically has a
        probability of over 15%.
    limits : "auto" or (lower, upper)
        A floor and a cap that censor the response, with None for no limit. "auto" finds those at
        which many rows lie.
    offset : str or array_like, optional
        A term whose coefficient is 1, as ``offset()`` in the formula. New data must have it too;
        for an array, in a column called "offset".
    weights : str or array_like, optional
        Sampling weights. Their overall scale has no effect.
    groups : str or array_like, optional
        Cluster labels. Rows in a cluster may depend on each other.
    time : str or array_like, optional
        The order in time, if it is not the order of the rows.
    event : str or array_like, optional
        1 where the response was observed, and 0 where it is right-censored.
    censoring_strata : str or array_like, optional
        Without `debias`, labels within which the weights for censoring are estimated. By default
        they are found from the predictors.
    dependence : {"auto", "none", "markov"}
        Whether to treat the rows as a time series; "auto" tests for it.
    missing : {"drop", "raise"}
        How to handle rows with a missing value in a column that the model uses.
    max_rank : int, optional
        The maximum number of features for each kernel term. By default 400, and fewer above
        300,000 rows.
    seed : int
        The random seed for folds and resampling. The default estimate uses neither.
    n_jobs : int
        The number of workers for cross-validation, resampling and passes over more than 100,000
        rows. The results do not depend on it.
    progress : bool
        Show a progress bar in a terminal or notebook once the fit has run for two seconds.

    Returns
    -------
    ModalResults

    Examples
    --------
    >>> from pymode.datasets import load_speed_flow
    >>> res = modereg("speed ~ flow", data=load_speed_flow(lane=2), kernel="gaussian")
    >>> res.formula
    'speed ~ s(flow)'
    """
    arguments = dict(locals())  # this must come first, while the only locals are the parameters
    del arguments["formula"], arguments["data"]
    fit = fit_formula(formula, data, get_caller_variables(), arguments)
    return ModalResults(fit, (data, arguments))


def multimodereg(
    formula: str,
    data: Any,
    *,
    bandwidth: float | None = None,
    lengthscale: Any = None,
    weights: Any = None,
    missing: str = "drop",
    seed: int = 0,
    progress: bool = True,
) -> MultiModalResults:
    """Find every branch of local modes, by local-linear conditional mean shift.

    Parameters
    ----------
    formula : str
        A response, up to three numeric predictors, and any factors. Each combination of the
        factors' levels is fitted separately.
    data : DataFrame or dict
        As in `modereg`, but in memory.
    bandwidth : float, optional
        The width of the Gaussian kernel on the response. By default it follows the highest
        branch's spread, and broad branches are also sought at two and four times that.
    lengthscale : float or dict, optional
        The width h of the weights ``exp(-d^2 / h^2)`` on the predictors, in their units. By
        default each branch has its own, by cross-validation.
    weights, missing, progress
        As in `modereg`.
    seed : int
        The random seed for the folds on which prediction sets are calibrated.

    Returns
    -------
    MultiModalResults
    """
    require_choice("missing", missing, MISSING_POLICIES)
    dataset = prepare_dataset(
        formula,
        data,
        get_caller_variables(),
        {"weights": weights},
        get_formula_functions(),
        is_joint=True,
        missing=missing,
    )
    response = dataset.design.response
    if response.is_survival or response.levels:
        raise TypeError(
            f"multimodereg needs an exact, numeric response, not {response.code}. Use modereg."
        )
    options = Options(
        bandwidth="auto" if bandwidth is None else bandwidth,
        lengthscale=lengthscale,
        seed=seed,
        debias=False,
    )
    with run_job("multimodereg", progress):
        return MultiModalResults(dataset, fit_cells(dataset, options))


def load(path: str | os.PathLike[str]) -> Any:
    """Load a result that its ``save()`` method wrote.

    Loading evaluates the saved formula, which is Python code. Open only files that you trust.

    Parameters
    ----------
    path : str or path-like

    Returns
    -------
    ModalResults or MultiModalResults
    """
    state = read_state(path)
    result_class = MultiModalResults if state["result"] == "multimodereg" else ModalResults
    result = object.__new__(result_class)
    try:
        result.__setstate__(state)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        reason = error if isinstance(error, ValueError) else f"it is damaged ({error!r})."
        raise ValueError(f"Cannot load path={os.fspath(path)!r}: {reason}") from error
    return result
