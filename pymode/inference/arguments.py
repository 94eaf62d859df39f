"""Conversion from the arguments of `modereg` to a fitted model, and back."""

import warnings
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

lazy from statsmodels.tools.sm_exceptions import ConvergenceWarning

from pymode.estimation.scoring import MAX_ROUNDS
from pymode.formula.dask_source import DaskSource
from pymode.formula.dataset import prepare_dataset
from pymode.formula.design import PACKAGE_PATH_PREFIX
from pymode.formula.frames import format_suggestion, is_partitioned
from pymode.inference.fitted import FittedModel
from pymode.options import MISSING_POLICIES, Options, require_choice
from pymode.runtime import run_job
from pymode.solver.starts import MAX_STEPS
from pymode.terms.registry import get_formula_functions

# The arguments that give a value for each row, as a column name or an array.
ROLES = ("weights", "groups", "time", "offset", "event", "censoring_strata")
FORMULA_ARGUMENTS = ("spread", "skew", "missing")


def fit_formula(
    formula: str, data: Any, namespace: Mapping[str, Any], arguments: dict[str, Any]
) -> FittedModel:
    """Fit a formula, and warn if the fit does not converge.

    Parameters
    ----------
    formula, data
        As in `modereg`.
    namespace
        The caller's variables, to which the formula may refer.
    arguments
        Every other argument of `modereg`, by name.
    """
    options = _build_options(arguments)
    roles = {role: arguments[role] for role in ROLES}
    read_data = DaskSource.from_formula if is_partitioned(data) else prepare_dataset
    with run_job("modereg", options.progress):
        rows = read_data(
            formula,
            data,
            namespace,
            roles,
            get_formula_functions(),
            is_joint=options.uses_joint_kernel,
            missing=arguments["missing"],
            spread=arguments["spread"],
            skew=arguments["skew"],
        )
        if isinstance(rows, DaskSource):
            fit = FittedModel.from_partitions(rows, options)
        else:
            fit = FittedModel.from_dataset(rows, options)
    if not fit.estimate.converged:
        _warn_not_converged(fit)
    return fit


def reconstruct_arguments(fit: FittedModel) -> tuple[Any, dict[str, Any]]:
    """Return the data and the arguments of `modereg` that reproduce `fit` from its stored rows."""
    data = fit.training.data
    arguments = dict(vars(fit.options))
    if fit.options.debias == _get_default_debias(fit.options.bandwidth):
        arguments["debias"] = None  # so that it follows a change of bandwidth=
    arguments["missing"] = "drop"
    arguments["spread"] = fit.design.spread.text if fit.design.spread else "auto"
    arguments["skew"] = fit.design.skew.text if fit.design.skew else "auto"
    arguments |= dict.fromkeys(ROLES)
    frame = data.frame
    for role, column_name in fit.role_names.items():
        arguments[role] = column_name or data.get_role_values(role)
        if column_name and column_name not in frame:
            frame = frame.assign(**{column_name: data.get_role_values(role)})
    return frame.set_axis(data.index), arguments


def _build_options(arguments: dict[str, Any]) -> Options:
    """Validate the `arguments` of `modereg`, and return those that configure the estimator."""
    option_values = {field.name: arguments[field.name] for field in fields(Options)}
    valid_names = [*option_values, *ROLES, *FORMULA_ARGUMENTS]
    for name in arguments:
        if name not in valid_names:
            raise TypeError(
                f"modereg has no argument {name!r}. {format_suggestion(name, valid_names)}"
            )
    require_choice("missing", arguments["missing"], MISSING_POLICIES)
    if option_values["debias"] is None:
        option_values["debias"] = _get_default_debias(option_values["bandwidth"])
    return Options(**option_values)


def _get_default_debias(bandwidth: Any) -> bool:
    """Return the value that ``debias=None`` stands for."""
    return isinstance(bandwidth, str) and bandwidth == "auto"


def _warn_not_converged(fit: FittedModel) -> None:
    reason = "the kernel IRLS reached its iteration limit"
    if fit.options.debias:
        reason = f"Fisher scoring reached MAX_ROUNDS={MAX_ROUNDS}"
    elif not fit.partitions:
        reason += f", MAX_STEPS={MAX_STEPS}"
    warnings.warn(
        f"The fit of {fit.design.formula.text!r} did not converge: {reason}. Simplify the formula, "
        'or pass spread="~ 1", skew="~ 1" or a wider bandwidth=.',
        ConvergenceWarning,
        skip_file_prefixes=(PACKAGE_PATH_PREFIX,),
    )
