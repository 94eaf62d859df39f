"""The results of `bandwidth_diagnostics` and `dependence_diagnostics`."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from pymode.arrays import Ints
from pymode.data.setup import create_serial_sampling
from pymode.dependence.gap import estimate_sequence_gaps
from pymode.dependence.sampling import Serial
from pymode.dependence.series import choose_block_length, compute_autocorrelation
from pymode.inference.bandwidth_path import compute_bandwidth_path
from pymode.inference.fitted import FittedModel
from pymode.runtime import run_job
lazy from pymode.plots.diagnostics import draw_autocorrelation, draw_bandwidth_diagnostics

MAX_LAG = 40
MIN_ROWS_PER_LAG = 3


class BandwidthDiagnostics:
    """The fit without bias correction as a function of the bandwidth.

    It moves from the mode at small bandwidths to the mean at large ones.

    Attributes
    ----------
    table : DataFrame
        A row for each ``bandwidth``; ``chosen`` marks that of the fit. ``ccv_1`` to ``ccv_3`` are
        the held-out density at zero in each step of concatenated cross-validation, and
        ``criterion`` equals the last of them. ``edf`` is the effective degrees of freedom,
        ``share`` the mean robustness weight, ``effective_rows`` the effective sample size of those
        weights, and ``level`` the mean fitted value.
    params : DataFrame
        A linear model's coefficients at each bandwidth. It has no columns if the model has smooth
        terms or random effects.
    surface : DataFrame
        The criterion at multiples of the tuned lengthscales (rows) and lambdas (columns).
    ccv_steps : list of float
        The initial bandwidth of cross-validation, and those that its three steps choose.
    """

    def __init__(self, fit: FittedModel) -> None:
        with run_job("diagnostics", fit.options.progress):
            table, surface, ccv_steps, row_indices, fitted_values = compute_bandwidth_path(fit)
        data = fit.training.data
        self.table = table
        self.surface = surface
        self.ccv_steps = ccv_steps
        self._fitted_values = fitted_values  # of shape (len(table), len(row_indices))
        self._predictors = data.frame[data.design.inputs].iloc[row_indices]
        self._response_name = data.design.formula.response
        self.params = self._compute_params(fit, row_indices)

    def _compute_params(self, fit: FittedModel, row_indices: Ints) -> pd.DataFrame:
        """Recover a linear model's coefficients from its fitted values at each bandwidth."""
        bandwidths = pd.Index(self.table["bandwidth"])
        if fit.curve.model.tested_terms:
            return pd.DataFrame(index=bandwidths)
        model_frame = fit.training.data.model_frame.take(row_indices)
        targets = fit.units.standardize_response(self._fitted_values, model_frame).T
        design_matrix = fit.training.problem.design_matrix.take(row_indices).toarray()
        coefficients = np.linalg.lstsq(design_matrix, targets, rcond=None)[0]
        parameters = fit.parameters
        values = (parameters.transform @ coefficients).T + parameters.shift
        return pd.DataFrame(values, index=bandwidths, columns=parameters.names)

    def __repr__(self) -> str:
        return self.table.to_string(index=False, float_format="{:.4g}".format)

    def _repr_html_(self) -> str:
        return self.table.to_html(index=False, float_format="{:.4g}".format)

    def plot(self, ax: Sequence[Axes] | None = None) -> Figure:
        """Plot the criterion, the effective degrees of freedom and the fit against the bandwidth.

        Parameters
        ----------
        ax : sequence of Axes, optional
            Four to six axes, depending on the model; six are always enough. By default, a new
            figure.

        Returns
        -------
        Figure
        """
        return draw_bandwidth_diagnostics(
            table=self.table,
            surface=self.surface,
            ccv_steps=self.ccv_steps,
            params=self.params,
            predictors=self._predictors,
            fitted_values=self._fitted_values,
            response_name=self._response_name,
            axes=ax,
        )


class DependenceDiagnostics:
    """Serial dependence of the residual scores, in row order or in the order of ``time=``.

    Attributes
    ----------
    spectral_gap, absolute_spectral_gap, pseudo_spectral_gap : float
        The estimated gaps, as in `pymode.spectral_gap`; 1 for independent rows.
    reversible : bool
        Whether the scores are consistent with a time-reversible chain.
    effective_nobs : float
        ``(2 gap - gap^2) n``, or the pseudo gap times n if the chain is not reversible. It comes
        from a bound on the risk, and is too large to use for standard errors.
    autocorrelation : Series
        The autocorrelation of the scores, by lag.
    block_length : int
        The block length of the bootstrap; 1 unless the fit treats the rows as a time series.
    """

    def __init__(self, fit: FittedModel) -> None:
        case_weights = fit.training.row_fit.case_weights
        weighted_scores = fit.training.row_fit.working.score
        time_order = create_serial_sampling(fit.training.data).order
        time_order = time_order[case_weights[time_order] > 0]
        scores = weighted_scores[time_order] / case_weights[time_order]
        self._row_count = len(scores)

        gaps = estimate_sequence_gaps(scores)
        self.spectral_gap = gaps.spectral
        self.absolute_spectral_gap = gaps.absolute
        self.pseudo_spectral_gap = gaps.pseudo
        self.reversible = gaps.reversible
        self.effective_nobs = gaps.effective_share * self._row_count

        max_lag = min(MAX_LAG, self._row_count // MIN_ROWS_PER_LAG)
        correlations = compute_autocorrelation(scores, max_lag)
        self.autocorrelation = pd.Series(correlations, name="autocorrelation").rename_axis("lag")
        self.block_length = 1
        if isinstance(fit.training.sampling, Serial):
            self.block_length = choose_block_length(weighted_scores[fit.training.sampling.order])

    def __repr__(self) -> str:
        return (
            f"<DependenceDiagnostics: absolute gap {self.absolute_spectral_gap:.3f}, pseudo gap "
            f"{self.pseudo_spectral_gap:.3f}, "
            f"{self.effective_nobs:,.0f} effective rows of {self._row_count:,}>"
        )

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot the autocorrelation of the scores, with its 95% band under independence.

        Parameters
        ----------
        ax : Axes, optional
            Where to draw. By default, a new figure.

        Returns
        -------
        Axes
        """
        return draw_autocorrelation(self.autocorrelation, self._row_count, ax)
