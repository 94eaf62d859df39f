"""Average effects, adjusted predictions and slopes, in the units of the original columns."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice, product
from typing import Any

import numpy as np
import pandas as pd

from pymode.arrays import Floats
from pymode.formula.frames import Table
from pymode.inference.averaging import (
    AveragingGroups,
    GroupAverager,
    GroupAverages,
    compute_averages,
)
from pymode.inference.effects import (
    adjust_for_multiplicity,
    compute_average_standard_errors,
    compute_row_slopes,
)
from pymode.inference.finite_differences import perturb_column
from pymode.inference.fitted import FittedModel
from pymode.inference.prediction_rows import PredictionRows
from pymode.inference.variables import (
    assign_constants,
    is_aliased,
    is_numeric_predictor,
    require_input,
)
from pymode.matrix import DenseMatrix
from pymode.options import require_alpha
from pymode.results.effect_arguments import (
    Levels,
    Scenario,
    build_groups,
    choose_default_values,
    expand_scenarios,
    find_effect_levels,
    list_default_variables,
    to_name_list,
)
from pymode.results.intervals import compute_t_test, tabulate_symmetric_interval
from pymode.results.lazy import is_lazy, map_partitions

MAX_PAIRWISE_VALUES = 100


class EffectsMixin:
    """The methods of `ModalResults` that estimate effect sizes, by the delta method."""

    _fit: FittedModel

    def effects(
        self,
        variables: str | Sequence[str] | None = None,
        by: str | Sequence[str] | None = None,
        at: Mapping[str, Any] | None = None,
        alpha: float = 0.05,
    ) -> pd.DataFrame:
        """Return each variable's effect on the mode, averaged over the fitted rows.

        The effect of a numeric predictor is its slope, per day for a date. The effect of a factor's
        level is its difference from the baseline. Differences include any switch to a point mass;
        slopes describe the rows outside point masses. For a discrete response, differences are of
        the predicted values, and slopes are of the latent mode.

        Parameters
        ----------
        variables : str or list of str, optional
            Columns of the data. By default all that the model uses, except offsets and the
            grouping factors of random and fixed effects.
        by : str or list of str, optional
            Average separately within each combination of these columns' values.
        at : dict, optional
            Values to which columns are first set in every row. A list gives rows for each value.
        alpha : float, default 0.05
            One minus the confidence level.

        Returns
        -------
        DataFrame
            ``term``, ``contrast``, any columns of `by` and lists in `at`, and then ``estimate``,
            ``std_error``, ``statistic``, ``p_value``, ``conf_low`` and ``conf_high``.
        """
        require_alpha(alpha)
        fit = self._fit
        at = at or {}
        groups = build_groups(fit, to_name_list(by))
        scenarios = expand_scenarios(fit, at)
        names = to_name_list(variables) or list_default_variables(fit)
        levels_by_name = {name: find_effect_levels(fit, name) for name in names}
        cases = list(product(levels_by_name, scenarios))

        def sum_all_effects(chunk_fit: FittedModel) -> Iterator[GroupAverages]:
            for name, scenario in cases:
                yield from _sum_effects(chunk_fit, name, levels_by_name[name], scenario, groups)

        # There is one average for each contrast of each case, in that order.
        averages = iter(compute_averages(fit, groups, sum_all_effects))
        listed_names = [name for name, value in at.items() if np.ndim(value)]
        group_index = groups.keys.index
        tables = []
        for name, scenario in cases:
            listed_values = {column: scenario[column] for column in listed_names}
            keys = pd.concat([groups.keys, pd.DataFrame(listed_values, group_index)], axis=1)
            contrasts = _label_contrasts(fit, levels_by_name[name])
            for contrast, average in zip(contrasts, islice(averages, len(contrasts)), strict=True):
                labels = pd.DataFrame({"term": name, "contrast": contrast}, index=group_index)
                tests = _tabulate_tests(fit, average.mask_unidentified(), alpha)
                renamed_keys = _rename_conflicts(keys, reserved_names=[*labels, *tests])
                tables.append(pd.concat([labels, renamed_keys, tests], axis=1))
        if not tables:
            raise ValueError("The model has no predictor that can have an effect.")
        return pd.concat(tables, ignore_index=True)

    def adjusted(
        self, at: str | Mapping[str, Any], alpha: float = 0.05, pairwise: bool = False
    ) -> pd.DataFrame:
        """Return the average prediction when every fitted row is set to the given values.

        Parameters
        ----------
        at : str or dict
            A column, which is set to each of its levels or quartiles; or values by column, of
            which every combination is used.
        alpha : float, default 0.05
            One minus the confidence level.
        pairwise : bool, default False
            Return all pairwise differences, with intervals and p-values that control the
            family-wise error rate.

        Returns
        -------
        DataFrame
            The columns of `at`, ``estimate``, ``std_error``, ``conf_low`` and ``conf_high``. If
            `pairwise`, ``contrast`` and then the numeric columns of `effects`.
        """
        require_alpha(alpha)
        fit = self._fit
        groups = build_groups(fit, names=[])
        if isinstance(at, str):
            at = {at: choose_default_values(fit, at)}
        scenarios = expand_scenarios(fit, at)

        def sum_modes(chunk_fit: FittedModel) -> Iterator[GroupAverages]:
            data = chunk_fit.training.data
            averager = GroupAverager(chunk_fit, list(scenarios[0]), groups)
            for scenario in scenarios:
                _, model_frame = assign_constants(
                    chunk_fit.design, data.frame, data.model_frame, scenario
                )
                yield averager.sum_modes(model_frame)

        means = _concatenate_averages(compute_averages(fit, groups, sum_modes))
        if pairwise:
            labels = [", ".join(map(str, scenario.values())) for scenario in scenarios]
            return _tabulate_pairwise_differences(fit, means, labels, alpha)
        table = _tabulate_adjusted_means(fit, means.mask_unidentified(), alpha)
        keys = _rename_conflicts(pd.DataFrame(scenarios), reserved_names=list(table))
        return pd.concat([keys, table], axis=1)

    def slopes(self, variable: str, new: Any = None, alpha: float = 0.05) -> pd.DataFrame:
        """Return the derivative of the mode with respect to a variable, at each row.

        If the response has point masses, it is the derivative of the mode of the other rows.

        Parameters
        ----------
        variable : str
            A numeric column, or a column of dates for the change per day.
        new : DataFrame or dict, optional
            The predictors. By default, the fitted rows.
        alpha : float, default 0.05
            One minus the confidence level.

        Returns
        -------
        DataFrame
            The columns ``fit``, ``se``, ``lower`` and ``upper``.
        """
        require_alpha(alpha)
        fit = self._fit
        design = fit.design
        require_input(design, variable, "variable")
        if is_lazy(fit, new):
            return map_partitions(
                self, new, lambda result, partition: result.slopes(variable, partition, alpha)
            )
        if new is None:
            frame = fit.training.data.frame
            model_frame = fit.training.data.model_frame
            is_complete = np.ones(len(frame), dtype=bool)
            index = fit.training.data.index
        else:
            table = Table(new, "new")
            frame, model_frame, is_complete = design.evaluate_new_data(table, design.inputs)
            index = table.index
            design.warn_if_extrapolated(frame)

        slope: Floats = np.zeros(0)
        slope_error: Floats = np.zeros(0)
        if is_complete.any():
            if not is_numeric_predictor(design, frame, variable):
                raise ValueError(
                    f"The model reads {variable!r} as categories, which have no slope: "
                    "use effects()."
                )
            above, below, distance = perturb_column(design, frame, model_frame, variable)
            slope, slope_error = compute_row_slopes(fit, above, below, distance)
        if is_aliased(fit.curve.model, design, variable):
            slope = np.full(len(slope), np.nan)
            slope_error = np.full(len(slope), np.nan)
        # Only the row labels are needed here, so the design matrix is empty.
        rows = PredictionRows(DenseMatrix(np.zeros((0, 0))), model_frame, is_complete, index)
        return tabulate_symmetric_interval(
            rows, slope, slope_error, fit.critical_values.compute_value(alpha)
        )


def _label_contrasts(fit: FittedModel, levels: Levels | None) -> list[str]:
    """Return the label of each effect that `_sum_effects` returns."""
    if levels is None:
        return ["dY/dX (latent)" if fit.response_model.support.is_discrete else "dY/dX"]
    baseline, *other_labels = levels
    return [f"{label} - {baseline}" for label in other_labels]


def _sum_effects(
    fit: FittedModel, name: str, levels: Levels | None, scenario: Scenario, groups: AveragingGroups
) -> list[GroupAverages]:
    """Sum the effects of column `name` over the rows of `fit`, after applying `scenario`.

    The result is the slope if `levels` is None, or else each level's difference from the first.
    """
    design = fit.design
    averager = GroupAverager(fit, [name], groups, fixed_variables=scenario)
    frame, model_frame = assign_constants(
        design, fit.training.data.frame, fit.training.data.model_frame, scenario
    )
    if levels is None:
        above, below, distance = perturb_column(design, frame, model_frame, name)
        return [averager.sum_slopes(above, below, distance)]
    mode_sums = []
    for value in levels.values():
        _, level_frame = assign_constants(design, frame, model_frame, {name: value})
        mode_sums.append(averager.sum_modes(level_frame))
    baseline_sum = mode_sums[0]
    return [mode_sum - baseline_sum for mode_sum in mode_sums[1:]]


def _concatenate_averages(averages: list[GroupAverages]) -> GroupAverages:
    """Concatenate each field of `averages` along the group axis."""
    return GroupAverages._make(np.concatenate(fields) for fields in zip(*averages, strict=True))


def _tabulate_tests(fit: FittedModel, average: GroupAverages, alpha: float) -> pd.DataFrame:
    """Return each value of `average` with its standard error, t test and confidence interval."""
    estimate = average.value
    error = compute_average_standard_errors(fit, average)
    margin = fit.critical_values.compute_value(alpha) * error
    statistic, pvalue = compute_t_test(fit, pd.Series(estimate), error)
    return pd.DataFrame(
        {
            "estimate": estimate,
            "std_error": error,
            "statistic": statistic,
            "p_value": pvalue,
            "conf_low": estimate - margin,
            "conf_high": estimate + margin,
        }
    )


def _tabulate_adjusted_means(fit: FittedModel, means: GroupAverages, alpha: float) -> pd.DataFrame:
    """Return `means` with standard errors, and confidence limits in the response's range."""
    estimate = means.value
    error = compute_average_standard_errors(fit, means)
    link = fit.units.link
    offsets = np.outer([-1, 1], fit.critical_values.compute_value(alpha) * error)
    if fit.response_model.support.piles or fit.response_model.support.limits:
        # A point mass can put the average at an end of the range, where the link is infinite.
        lower, upper = fit.response_model.support.clip_values(estimate + offsets).clip(*link.limits)
    else:
        linear_estimate = link(estimate)
        lower, upper = link.apply_inverse(
            linear_estimate + offsets / link.differentiate_inverse(linear_estimate)
        )
    return pd.DataFrame(
        {"estimate": estimate, "std_error": error, "conf_low": lower, "conf_high": upper}
    )


def _tabulate_pairwise_differences(
    fit: FittedModel, means: GroupAverages, labels: list[str], alpha: float
) -> pd.DataFrame:
    """Return the differences of all pairs of `means`, adjusted for multiple comparisons."""
    if not 1 < len(labels) <= MAX_PAIRWISE_VALUES:
        raise ValueError(
            f"pairwise=True compares 2 to {MAX_PAIRWISE_VALUES} values, not {len(labels)}. "
            "Change the values in at=."
        )
    first, second = np.triu_indices(len(labels), 1)
    differences = GroupAverages._make(
        field[second] - field[first] for field in means
    ).mask_unidentified()
    table = _tabulate_tests(fit, differences, alpha)
    statistics = table["statistic"].to_numpy()
    critical_value, pvalues = adjust_for_multiplicity(
        fit, means, (first, second), statistics, alpha
    )
    margin = critical_value * table["std_error"]
    table["p_value"] = pvalues
    table["conf_low"] = differences.value - margin
    table["conf_high"] = differences.value + margin
    contrasts = [f"{labels[j]} - {labels[i]}" for i, j in zip(first, second, strict=True)]
    table.insert(0, "contrast", contrasts)
    return table


def _rename_conflicts(table: pd.DataFrame, reserved_names: Collection[str]) -> pd.DataFrame:
    """Append an underscore to each column of `table` whose name is in `reserved_names`."""
    return table.rename(columns={name: f"{name}_" for name in reserved_names})
