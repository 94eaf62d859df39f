"""The coefficients of the linear terms and their tests, with the interface of statsmodels."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import patsy
from scipy.special import fdtrc, stdtr
lazy from statsmodels.stats.contrast import ContrastResults, WaldTestResults

from pymode.arrays import Floats, Mask
from pymode.inference.fitted import FittedModel
from pymode.inference.term_estimates import compute_level_effects
from pymode.options import require_alpha

MIN_STANDARD_ERROR = 1e-300  # avoids division by zero
RANK_TOLERANCE = 1e-12  # relative singular values below it mark redundant constraints


class _LinearHypothesis(NamedTuple):
    """The hypothesis ``R params = q``: the estimate of ``R params``, its covariance, and q."""

    estimate: Floats
    covariance: Floats
    null_value: Floats


class CoefficientsMixin:
    """The attributes and methods of `ModalResults` for coefficients and their tests."""

    _fit: FittedModel
    use_t = True  # tells statsmodels' tools that tests use the t distribution

    @cached_property
    def _coefficients(self) -> Floats:
        """The values of `params`, with zeros for aliased columns."""
        parameters = self._fit.parameters
        return parameters.transform @ self._fit.curve.coef + parameters.shift

    @cached_property
    def _covariance(self) -> Floats:
        """The values of `cov_params`, without NaN for untestable coefficients."""
        transform = self._fit.parameters.transform
        if self._is_untestable.all():
            return np.zeros((len(transform), len(transform)))
        return transform @ (self._fit.estimate.covariance.total @ transform.T)

    @property
    def _coefficient_names(self) -> list[str]:
        return self._fit.parameters.names

    @property
    def _is_aliased(self) -> Mask:
        """Whether each column was dropped as collinear."""
        return self._fit.parameters.is_aliased

    @property
    def _is_untestable(self) -> Mask:
        """Whether each coefficient has no valid standard error; true for all after the lasso."""
        return self._is_aliased | self._fit.curve.model.selects_slopes

    @property
    def params(self) -> pd.Series:
        """The coefficients of the linear terms; NaN for a column dropped as collinear."""
        values = np.where(self._is_aliased, np.nan, self._coefficients)
        return pd.Series(values, index=self._coefficient_names)

    @property
    def random_effects(self) -> dict[str, pd.DataFrame]:
        """The random effects: a DataFrame for each grouping factor, with a row for each level.

        The columns are ``Intercept`` and each slope's name, followed by their standard errors
        under the same names with the prefix ``se_``.
        """
        fit = self._fit
        model = fit.curve.model
        grouping_codes = {term.group: term.grouping for term in model.random_effects}
        tables = {}
        for group_name, grouping_code in grouping_codes.items():
            effect_columns = {}
            error_columns = {}
            for term, coefficient_slice in zip(
                model.random_effects, model.random_slices, strict=True
            ):
                if term.group == group_name:
                    effects, effect_errors = compute_level_effects(
                        fit.estimate, term, coefficient_slice
                    )
                    effect_columns[term.coefficient] = effects
                    error_columns[f"se_{term.coefficient}"] = effect_errors
            levels = fit.design.factors[grouping_code].levels
            table = pd.DataFrame(effect_columns | error_columns, index=levels)
            table.index.name = group_name
            tables[group_name] = table
        return tables

    @property
    def df_resid(self) -> float:
        """The degrees of freedom of the t and F distributions that intervals and tests use."""
        return self._fit.estimate.covariance.df

    def cov_params(self) -> pd.DataFrame:
        """Return the covariance matrix of `params`.

        Returns
        -------
        DataFrame
            A row and a column for each coefficient. They are NaN for a column dropped as
            collinear, and for all coefficients if the lasso selected the slopes.
        """
        is_undefined = self._is_untestable[:, None] | self._is_untestable
        names = self._coefficient_names
        values = np.where(is_undefined, np.nan, self._covariance)
        return pd.DataFrame(values, index=names, columns=names)

    @property
    def bse(self) -> pd.Series:
        """The standard errors of `params`."""
        variances = np.where(self._is_untestable, np.nan, np.diag(self._covariance))
        return pd.Series(np.sqrt(variances.clip(0)), index=self._coefficient_names)

    @property
    def tvalues(self) -> pd.Series:
        """The t statistics, ``params / bse``."""
        return self.params / self.bse

    @property
    def pvalues(self) -> pd.Series:
        """The two-sided p-values of `tvalues`."""
        return 2 * stdtr(self.df_resid, -self.tvalues.abs())

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return confidence intervals for `params`.

        Parameters
        ----------
        alpha : float, default 0.05
            One minus the confidence level.

        Returns
        -------
        DataFrame
            The lower limits in column 0 and the upper limits in column 1, as in statsmodels.
        """
        require_alpha(alpha)
        margin = self._fit.critical_values.compute_value(alpha) * self.bse
        return pd.DataFrame({0: self.params - margin, 1: self.params + margin})

    def t_test(self, r_matrix: Any) -> Any:
        """Test linear hypotheses one at a time.

        Parameters
        ----------
        r_matrix : str, array_like or tuple
            Hypotheses such as ``"a = b, c = 2"``, a matrix R for ``R params = 0``, or ``(R, q)``.

        Returns
        -------
        statsmodels.stats.contrast.ContrastResults
        """
        hypothesis = self._parse_hypothesis(r_matrix)
        standard_error = np.sqrt(np.diag(hypothesis.covariance))
        statistic = (hypothesis.estimate - hypothesis.null_value) / standard_error
        return ContrastResults(
            effect=hypothesis.estimate, t=statistic, sd=standard_error, df_denom=self.df_resid
        )

    def wald_test(self, r_matrix: Any, scalar: bool = True) -> Any:
        """Test linear hypotheses jointly, by an F test.

        Parameters
        ----------
        r_matrix : str, array_like or tuple
            As for `t_test`.
        scalar : bool, default True
            Return the statistic as a float. If False, it is an array of shape (1, 1).

        Returns
        -------
        statsmodels.stats.contrast.ContrastResults
        """
        statistic, rank = _compute_f_statistic(self._parse_hypothesis(r_matrix))
        f_value = statistic if scalar else np.array([[statistic]])
        return ContrastResults(F=f_value, df_denom=self.df_resid, df_num=rank)

    def f_test(self, r_matrix: Any) -> Any:
        """Test linear hypotheses jointly; the same as `wald_test`.

        Parameters
        ----------
        r_matrix : str, array_like or tuple
            As for `t_test`.

        Returns
        -------
        statsmodels.stats.contrast.ContrastResults
        """
        return self.wald_test(r_matrix)

    def wald_test_terms(self) -> Any:
        """Test all the coefficients of each linear term jointly.

        `smooth_table` has the tests of smooth terms and random effects.

        Returns
        -------
        statsmodels.stats.contrast.WaldTestResults
            Its ``table`` has a row for each term.
        """
        design = self._fit.design
        coefficient_terms = np.array(self._fit.parameters.terms)
        records = {}
        for term_name in design.layout.slices:
            if term_name in design.formula.absorbed:
                continue
            is_tested = (coefficient_terms == term_name) & ~self._is_aliased
            statistic = np.nan
            rank = 0
            if is_tested.any():
                r_matrix = np.eye(len(coefficient_terms))[is_tested]
                statistic, rank = _compute_f_statistic(self._parse_hypothesis(r_matrix))
            pvalue = fdtrc(rank, self.df_resid, statistic)
            records[term_name] = (statistic, pvalue, rank, self.df_resid)
        table = pd.DataFrame.from_dict(
            records, orient="index", columns=["statistic", "pvalue", "df_constraint", "df_denom"]
        )
        return WaldTestResults(statistic=None, distribution="F", dist_args=None, table=table)

    def _parse_hypothesis(self, r_matrix: Any) -> _LinearHypothesis:
        if self._fit.curve.model.selects_slopes:
            raise ValueError(
                'penalty="l1" selected the slopes, so tests of them would be invalid. '
                "Refit with another penalty."
            )
        names = self._coefficient_names
        try:
            constraint = patsy.DesignInfo(names).linear_constraint(r_matrix)
        except patsy.PatsyError as error:
            raise ValueError(f"Cannot read the hypothesis: {error}\nNames: {names}") from None
        restriction = constraint.coefs
        is_invalid = restriction.any(axis=0) & self._is_aliased
        if is_invalid.any():
            raise ValueError(
                "The hypothesis involves a column that was dropped as collinear: "
                f"{', '.join(np.array(names)[is_invalid])}. Remove it from r_matrix."
            )
        return _LinearHypothesis(
            estimate=restriction @ self._coefficients,
            covariance=restriction @ self._covariance @ restriction.T,
            null_value=constraint.constants[:, 0],
        )


def _compute_f_statistic(hypothesis: _LinearHypothesis) -> tuple[float, int]:
    """Return the Wald statistic divided by its rank, and that rank.

    The constraints are standardized first, so that the rank does not depend on their units.
    """
    standard_error = np.sqrt(np.diag(hypothesis.covariance)) + MIN_STANDARD_ERROR
    t_values = (hypothesis.estimate - hypothesis.null_value) / standard_error
    correlation = hypothesis.covariance / standard_error / standard_error[:, None]
    solution, _, rank, _ = np.linalg.lstsq(correlation, t_values, rcond=RANK_TOLERANCE)
    return float(t_values @ solution) / max(int(rank), 1), int(rank)
