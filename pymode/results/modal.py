"""`ModalResults`, the result of `modereg`."""

import os
from collections import ChainMap
from types import SimpleNamespace
from typing import Any

import pandas as pd

from pymode.arrays import Floats
from pymode.formula.scope import get_caller_variables
from pymode.formula.update import update_formula
from pymode.inference.arguments import fit_formula, reconstruct_arguments
from pymode.inference.fitted import FittedModel, SummaryStatistics
from pymode.inference.row_diagnostics import compute_breakdown_point, compute_robustness_weights
from pymode.inference.term_estimates import compute_representer_coefficients
from pymode.io import archive, schema
from pymode.results.bootstrap import Bootstrap
from pymode.results.coefficients import CoefficientsMixin
from pymode.results.diagnostics import BandwidthDiagnostics, DependenceDiagnostics
from pymode.results.distribution import DistributionMixin
from pymode.results.drop1 import tabulate_droppable_terms
from pymode.results.effects import EffectsMixin
from pymode.results.labels import decode_predictions
from pymode.results.lazy import is_lazy, map_partitions
from pymode.results.noise import PileResults, SpreadResults
from pymode.results.notes import list_notes
from pymode.results.plotting import PlottingMixin
from pymode.results.predictions import PredictionsMixin
from pymode.results.saving import SerializableMixin
from pymode.results.settings import (
    collect_settings,
    get_bandwidth,
    get_lengthscale,
    get_penalty_weight,
)
from pymode.solver.links import LINKS
lazy from pymode.results.summary import build_summary
lazy from pymode.results.tables import Summary


class ModalResults(
    CoefficientsMixin,
    PredictionsMixin,
    DistributionMixin,
    EffectsMixin,
    PlottingMixin,
    SerializableMixin,
):
    """A fitted modal regression, from `pymode.modereg` or `pymode.load`."""

    _result_type = "modereg"

    # The data and the keyword arguments of the call to `modereg`, which `update` reuses. They are
    # never saved, so a loaded result has this class-level default.
    _original_call: tuple[Any, dict[str, Any]] | None = None

    def __init__(
        self, fit: FittedModel, original_call: tuple[Any, dict[str, Any]] | None = None
    ) -> None:
        self._fit = fit
        self._original_call = original_call

    def __repr__(self) -> str:
        status = "" if self.converged else ", not converged"
        return (
            f"<ModalResults: {self.formula}, {self.nobs:,} rows, bandwidth {self.bandwidth:.3g}, "
            f"edf {self.edf:.1f}{status}>"
        )

    def _repr_html_(self) -> str:
        return self.summary().as_html()

    def _to_series(self, values: Floats, name: str) -> pd.Series:
        """Return one value for each fitted row as a Series on the data's index."""
        return pd.Series(values, index=self._fit.training.data.index, name=name)

    @property
    def formula(self) -> str:
        """The formula in its normalized form."""
        return self._fit.design.formula.text

    @property
    def model(self) -> SimpleNamespace:
        """``endog_names``, ``exog_names`` and ``formula``, which statsmodels' tools read."""
        return SimpleNamespace(
            endog_names=self._fit.design.formula.response,
            exog_names=list(self._coefficient_names),
            formula=self.formula,
        )

    @property
    def default_model_infos(self) -> dict[str, Any]:
        """Extra rows for statsmodels' ``summary_col``: "yes" for each term not in `params`."""
        fit = self._fit
        names = [
            *(term.name for term in fit.curve.model.tested_terms),
            *fit.design.formula.absorbed,
        ]
        return dict.fromkeys(names, lambda result: "yes")

    @property
    def nobs(self) -> int:
        """The number of rows used: complete, with a positive weight, and not singletons."""
        return self._fit.counts["used"]

    @property
    def converged(self) -> bool:
        """Whether the solver, and the bias correction if any, reached their tolerances."""
        return self._fit.estimate.converged

    @property
    def edf(self) -> float:
        """The effective degrees of freedom of the whole fit."""
        return self._fit.estimate.edf

    @property
    def bandwidth(self) -> float:
        """The modal kernel's bandwidth sigma at a typical row, in the response's units."""
        return get_bandwidth(self._fit)

    @property
    def lengthscale(self) -> Any:
        """The lengthscale h: a number, or a dict by predictor; by term if terms share any."""
        return get_lengthscale(self._fit)

    @property
    def lam(self) -> Any:
        """The penalty weight lambda: a number, a dict by term, or None if nothing is penalized."""
        return get_penalty_weight(self._fit)

    @property
    def settings(self) -> dict[str, Any]:
        """The keyword arguments with which `modereg` reproduces this fit.

        They include any columns given as ``weights=``, ``groups=`` and so on.
        """
        return collect_settings(self._fit)

    @property
    def fittedvalues(self) -> pd.Series:
        """The estimated mode at each complete row."""
        if is_lazy(self._fit):
            return map_partitions(self, None, lambda result, _: result.fittedvalues)
        table = self._to_series(self._fit.evaluator.fitted_modes, "fit").to_frame()
        return decode_predictions(self._fit, table)["fit"].rename("fitted")

    @property
    def resid(self) -> pd.Series:
        """The response minus the fitted mode; for an ordinal response, in levels."""
        if is_lazy(self._fit):
            return map_partitions(self, None, lambda result, _: result.resid)
        residuals = self._fit.training.data.response - self._fit.evaluator.fitted_modes
        return self._to_series(residuals, "resid")

    @property
    def robustness_weights(self) -> pd.Series:
        """Each row's final IRLS weight, from 0 (ignored) to 1 (on the fit)."""
        if is_lazy(self._fit):
            return map_partitions(self, None, lambda result, _: result.robustness_weights)
        return self._to_series(compute_robustness_weights(self._fit), "weight")

    @property
    def spread(self) -> SpreadResults:
        """The model for the width of the noise's peak."""
        return SpreadResults(self._fit)

    @property
    def pile(self) -> PileResults | None:
        """The largest point mass of the response, such as a floor, a cap or zero; or None."""
        return PileResults(self._fit) if self._fit.response_model.support.piles else None

    @property
    def dual_coef(self) -> pd.Series | pd.DataFrame | None:
        """The coefficient of the kernel centered on each row; None without a smooth term.

        With several smooth terms there is a column for each. The kernel of a spline is the
        covariance function of its prior.
        """
        fit = self._fit
        fit.require_in_memory("dual_coef")
        smooths = fit.curve.model.smooths
        coefficients = fit.training.row_fit.dual_coefs or [
            compute_representer_coefficients(fit.training, term) for term in smooths
        ]
        if not smooths:
            return None
        if len(smooths) == 1:
            return self._to_series(coefficients[0], smooths[0].label)
        columns = {term.label: values for term, values in zip(smooths, coefficients, strict=True)}
        return pd.DataFrame(columns, index=fit.training.data.index)

    @property
    def smooth_table(self) -> pd.DataFrame:
        """A row for each smooth term and random effect, with an F test of no effect.

        The columns are ``edf``, the F ``statistic``, its numerator ``df``, ``pvalue`` and ``lam``.
        """
        terms = self._fit.curve.model.tested_terms
        records = [
            (test.edf, test.statistic, test.rank, test.pvalue, term.lam * term.lam_unit)
            for term, test in zip(terms, self._fit.estimate.term_tests, strict=True)
        ]
        return pd.DataFrame(
            records,
            index=[term.label for term in terms],
            columns=["edf", "statistic", "df", "pvalue", "lam"],
        )

    @property
    def breakdown_point(self) -> float:
        """The smallest fraction of added, distant outliers that can make the fit unbounded.

        It is ``k / (n + k)`` with ``k = floor(sum(phi(r / sigma)) - n * penalty / sigma^2) + 1``
        (Theorem 3 of the Markov paper). It gives no guarantee against a nearby cluster,
        high-leverage rows, or outliers within one level of a factor.
        """
        return compute_breakdown_point(self._fit)

    def summary(self, alpha: float = 0.05) -> Summary:
        """Summarize the fit.

        Parameters
        ----------
        alpha : float, default 0.05
            One minus the confidence level of the coefficients' intervals.

        Returns
        -------
        Summary
            It has ``as_text()``, ``as_html()`` and ``as_latex()``.
        """
        return build_summary(self._fit, self.tidy(alpha), self.glance().iloc[0], alpha)

    def tidy(self, alpha: float = 0.05, *, exponentiate: bool = False) -> pd.DataFrame:
        """Return a row for each coefficient, smooth term and random effect, as R's broom does.

        Parameters
        ----------
        alpha : float, default 0.05
            One minus the confidence level of ``conf_low`` and ``conf_high``.
        exponentiate : bool, default False
            Return the estimates and their limits as ratios: of modes for the "log" link, and of
            odds for "logit". The standard errors stay on the link scale.

        Returns
        -------
        DataFrame
            The columns ``term``, ``estimate``, ``std_error``, ``statistic``, ``p_value``,
            ``conf_low`` and ``conf_high``; and ``edf``, if there is a smooth term or random effect.
        """
        if exponentiate and not LINKS[self._fit.options.link].has_ratio_coefficients:
            raise ValueError('exponentiate=True gives ratios, which need link="log" or "logit".')
        limits = self.conf_int(alpha)
        columns = {
            "estimate": self.params,
            "std_error": self.bse,
            "statistic": self.tvalues,
            "p_value": self.pvalues,
            "conf_low": limits[0],
            "conf_high": limits[1],
        }
        table = pd.concat(columns, axis=1)
        if exponentiate:
            for name in ("estimate", "conf_low", "conf_high"):
                table[name] = LINKS["log"].apply_inverse(table[name].to_numpy())
        smooth_table = self.smooth_table.rename(columns={"pvalue": "p_value"})
        if len(smooth_table):
            table = pd.concat([table, smooth_table[["statistic", "p_value", "edf"]]])
        return table.rename_axis("term").reset_index()

    def glance(self) -> pd.DataFrame:
        """Return one row that describes the whole fit, as R's broom does.

        Returns
        -------
        DataFrame
            The columns ``formula``, ``nobs``, ``bandwidth``, ``edf``, ``df_resid``,
            ``breakdown_point``, ``converged``, ``modal_risk`` and ``dependence``.
        """
        record = {
            "formula": self.formula,
            "nobs": self.nobs,
            "bandwidth": self.bandwidth,
            "edf": self.edf,
            "df_resid": self.df_resid,
            "breakdown_point": self.breakdown_point,
            "converged": self.converged,
            "modal_risk": self.modal_risk(),
            "dependence": self._fit.estimate.dependence,
        }
        return pd.DataFrame([record])

    def augment(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the model's columns with each row's fit, interval, residual and weight.

        Parameters
        ----------
        alpha : float, default 0.05
            One minus the confidence level of ``.lower`` and ``.upper``.

        Returns
        -------
        DataFrame
            A row for each complete row of the data: the model's columns, ``.fitted``, ``.se_fit``,
            ``.lower``, ``.upper``, ``.resid`` and ``.weight``.
        """
        if is_lazy(self._fit):
            return map_partitions(self, None, lambda result, _: result.augment(alpha))
        interval = self.predict(interval="confidence", alpha=alpha)
        # Arrays, because the stored frame does not have the data's index.
        columns = {
            ".fitted": interval["fit"].array,
            ".se_fit": interval["se"].array,
            ".lower": interval["lower"].array,
            ".upper": interval["upper"].array,
            ".resid": self.resid.array,
            ".weight": self.robustness_weights.array,
        }
        data = self._fit.training.data
        return data.frame.assign(**columns).set_axis(data.index)

    def update(self, formula: str | None = None, **options: Any) -> ModalResults:
        """Refit and retune with another formula or other arguments.

        Parameters
        ----------
        formula : str, optional
            A dot stands for the same side of the current formula, as in ``". ~ . + z"``.
        **options
            Any arguments of `modereg`, including `data`. By default `data` is the original frame,
            with any changes since the fit; a loaded result has only the columns that it used.

        Returns
        -------
        ModalResults
            The new fit.
        """
        design = self._fit.design
        original_data, original_arguments = self._original_call or reconstruct_arguments(self._fit)
        data = options.pop("data", original_data)
        arguments = original_arguments | options
        new_formula = self.formula if formula is None else update_formula(design.formula, formula)
        # Variables that the original formula captured take precedence over the caller's.
        namespace = ChainMap[str, Any]({}, design.scope.captured, get_caller_variables())  # type: ignore[arg-type]
        fit = fit_formula(new_formula, data, namespace, arguments)
        return ModalResults(fit, original_call=(data, arguments))

    def drop1(self) -> pd.DataFrame:
        """Test each term that no other term contains.

        The tests are those of `wald_test_terms` and `smooth_table`; nothing is refitted.

        Returns
        -------
        DataFrame
            A row for each such term: the F ``statistic``, its numerator ``df``, and ``pvalue``.
        """
        return tabulate_droppable_terms(self._fit, self.wald_test_terms().table)

    def bootstrap(
        self,
        reps: int = 999,
        *,
        seed: int | None = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
        retune: bool = False,
    ) -> Bootstrap:
        """Bootstrap the fit by resampling rows, clusters or blocks of a time series.

        Each replicate re-estimates the spread, the curve and the bias correction.

        Parameters
        ----------
        reps : int, default 999
            The number of replicates.
        seed, n_jobs, progress : optional
            As in `modereg`; by default, those of the fit.
        retune : bool, default False
            Also repeat the tuning and the choice of branch. Each replicate then costs a full fit.

        Returns
        -------
        Bootstrap
        """
        self._fit.require_in_memory("bootstrap()")
        options = self._fit.options
        return Bootstrap(
            self,
            reps=reps,
            seed=options.seed if seed is None else seed,
            n_jobs=n_jobs or options.n_jobs,
            progress=options.progress if progress is None else progress,
            retune=retune,
        )

    def bandwidth_diagnostics(self) -> BandwidthDiagnostics:
        """Refit over a range of bandwidths, to show how sensitive the fit is to that choice.

        Returns
        -------
        BandwidthDiagnostics
        """
        return BandwidthDiagnostics(self._fit)

    def dependence_diagnostics(self) -> DependenceDiagnostics:
        """Measure the serial dependence of the residual scores.

        Returns
        -------
        DependenceDiagnostics
        """
        self._fit.require_in_memory("dependence_diagnostics()")
        return DependenceDiagnostics(self._fit)

    def save(self, path: str | os.PathLike[str], data: bool = True) -> None:
        """Write the result to a file that `pymode.load` reads.

        If writing fails, an existing file at `path` is unchanged.

        Parameters
        ----------
        path : str or path-like
        data : bool, default True
            Store the index and the columns that the model uses. Without them the file's size does
            not depend on the number of rows, and the result still predicts with intervals and has
            its summary. The rows of a Dask frame are never stored.
        """
        archive.write_state(
            archive.pack_state(self._result_type, self._to_record(include_rows=data)), path
        )

    def _to_record(self, include_rows: bool = True) -> dict[str, Any]:
        fit = self._fit
        if fit.partitions or (fit.stored_rows and not include_rows):
            summary_statistics = SummaryStatistics(
                counts=fit.counts,
                modal_risk=self.modal_risk(),
                breakdown_point=self.breakdown_point,
                notes=list_notes(fit),
                band_maxima=fit.critical_values.compute_band_maxima(),
            )
            fit = fit.drop_rows(summary_statistics)
        return schema.write_fit(fit)

    def _load_record(self, record: dict[str, Any]) -> None:
        self._fit = schema.read_fit(record)
