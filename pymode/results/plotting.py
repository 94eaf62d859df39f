"""The plot methods of `ModalResults`. matplotlib is imported when the first plot is drawn."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import ndtri
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from pymode.arrays import Floats
from pymode.inference.absorbed import relax_for_plots
from pymode.inference.comparators import fit_comparator
from pymode.inference.fitted import FittedModel
from pymode.inference.observations import Observations
from pymode.inference.row_diagnostics import compute_robustness_weights
from pymode.noise.outcome_model import OutcomeModel
from pymode.options import require_alpha
from pymode.results.grids import select_plotted_rows
from pymode.results.labels import format_link_suffix
from pymode.results.panels import build_fit_panel, build_term_panels, compute_reference_curve
from pymode.results.slices import build_slice_panels, compute_mode_interval
lazy from pymode.plots.curves import draw_panel, draw_term_panels
lazy from pymode.plots.diagnostics import draw_residual_diagnostics
lazy from pymode.plots.distributions import draw_response_histogram, draw_slices

KERNEL_GRID = np.linspace(-3, 3, 301)  # where the modal kernel is drawn, in bandwidths


class PlottingMixin:
    """The plot methods of `ModalResults`. None of them calls ``show()``."""

    _fit: FittedModel

    def plot(
        self,
        x: str | tuple[str, str] | None = None,
        *,
        ax: Axes | None = None,
        band: bool = True,
        alpha: float = 0.05,
        simultaneous: bool = False,
        mean: bool = False,
        median: bool = False,
        by: str | None = None,
        at: Mapping[str, Any] | None = None,
    ) -> Axes:
        """Plot the data, the modal curve and its confidence band.

        Other predictors are held at the values in the caption, and the data points are adjusted to
        those values. A model without predictors is plotted as a histogram.

        Parameters
        ----------
        x : str or pair of str, optional
            The predictor on the horizontal axis; by default, the first numeric one. A factor is
            plotted as points with error bars. A pair of numeric predictors gives a contour plot,
            which is blank far from the data.
        ax : Axes, optional
            Where to draw. By default, a new figure.
        band : bool, default True
            Draw the confidence band.
        alpha : float, default 0.05
            One minus the confidence level.
        simultaneous : bool, default False
            Draw a simultaneous band, as in `predict`.
        mean, median : bool, default False
            Add the mean or median curve, fitted with the same design matrix.
        by : str, optional
            Draw a curve for each level of this factor, or for the 10th, 50th and 90th percentiles
            of this numeric predictor. By default, the first factor with at most six levels that
            is not in `at`.
        at : dict, optional
            Values for other predictors; by default, their medians or most frequent levels. A list
            of values for `by` selects its curves.

        Returns
        -------
        Axes
        """
        require_alpha(alpha)
        fit = relax_for_plots(self._fit)
        reference_curves = []
        if mean:
            reference_curves.append("mean")
        if median:
            reference_curves.append("median")
        if not (fit.training.data.design.inputs or x or by or at):
            critical_value = fit.critical_values.compute_value(alpha) if band else 0.0
            return _plot_without_predictors(fit, critical_value, reference_curves, ax)
        critical_value = fit.critical_values.compute_value(alpha, simultaneous) if band else 0.0
        panel = build_fit_panel(fit, x, by, at or {}, critical_value, reference_curves)
        return draw_panel(panel, ax)

    def plot_terms(
        self,
        *,
        ax: Sequence[Axes] | None = None,
        alpha: float = 0.05,
        terms: str | Sequence[str] | None = None,
        residuals: bool = False,
    ) -> Figure:
        """Plot each term's centered effect, with its confidence band and a rug.

        A smooth term of two numeric predictors is a contour plot. A random effect shows its levels,
        sorted by their effects.

        Parameters
        ----------
        ax : sequence of Axes, optional
            One for each term that is drawn. By default, a new figure.
        alpha : float, default 0.05
            One minus the confidence level.
        terms : str or list of str, optional
            The terms, named as in `predict_terms`. By default, all but the intercept.
        residuals : bool, default False
            Add the partial residuals, and scale the axes to them.

        Returns
        -------
        Figure
        """
        require_alpha(alpha)
        term_names = [terms] if isinstance(terms, str) else terms
        fit = relax_for_plots(self._fit)
        panels = build_term_panels(fit, alpha, term_names, show_residuals=residuals)
        return draw_term_panels(panels, ax)

    def plot_slices(
        self,
        x: str | None = None,
        at: Any = None,
        *,
        ax: Sequence[Axes] | None = None,
        alpha: float = 0.05,
    ) -> Figure:
        """Plot the observed and the fitted distribution of the response at several values of `x`.

        Each histogram has the rows nearest in `x`, shifted and rescaled to the slice by the fitted
        mode and spread. If the model is correct, the fitted mode is at the peak of each histogram.

        Parameters
        ----------
        x : str, optional
            The predictor to slice. By default, the first numeric one.
        at : list or dict, optional
            The values of `x`; by default, four percentiles or the levels of a factor. A dict may
            also have values for other predictors, as in `plot`.
        ax : sequence of Axes, optional
            One for each slice. By default, a new figure.
        alpha : float, default 0.05
            One minus the confidence level of the mode's interval.

        Returns
        -------
        Figure
        """
        require_alpha(alpha)
        panels, caption = build_slice_panels(relax_for_plots(self._fit), x, at, alpha)
        return draw_slices(panels, self._fit.design.formula.response, caption, ax)

    def plot_diagnostics(self, *, ax: Sequence[Axes] | None = None) -> Figure:
        """Plot four residual diagnostics.

        They are the density of the residuals, the residuals against the fitted values, a histogram
        of `robustness_weights` and a normal quantile plot of `resid_quantile`.

        Parameters
        ----------
        ax : sequence of Axes, optional
            Four axes, or three to omit the last panel. By default, a new figure.

        Returns
        -------
        Figure
        """
        fit = self._fit
        estimate = fit.estimate
        response_scale = fit.curve.scale
        row_indices = select_plotted_rows(len(fit.training.data))
        # A response at a limit of the link's range has no residual on the link scale.
        is_at_limit = np.isin(fit.training.data.response[row_indices], fit.units.link.limits)
        row_indices = row_indices[~is_at_limit]
        # The kernel is centered on the smoothed mode, before the bias correction.
        kernel_center = -estimate.correction.offset if estimate.correction else 0.0
        linear_predictor = fit.units.to_linear_predictor(
            fit.training.row_fit.working.fitted, fit.training.data.model_frame
        )
        return draw_residual_diagnostics(
            fitted_values=linear_predictor[row_indices],
            residuals=response_scale * fit.training.residuals[row_indices],
            case_weights=fit.training.row_fit.case_weights[row_indices],
            robustness_weights=compute_robustness_weights(fit)[row_indices],
            kernel_grid=response_scale * (kernel_center + estimate.bandwidth * KERNEL_GRID),
            kernel_values=fit.loss.kernel.phi(KERNEL_GRID),
            quantile_residuals=_compute_plotted_quantile_residuals(fit),
            scale_suffix=format_link_suffix(fit),
            axes=ax,
        )


def _plot_without_predictors(
    fit: FittedModel, critical_value: float, reference_curves: list[str], ax: Axes | None
) -> Axes:
    rows = fit.evaluator.build_rows({"": [0]})  # one row; the model reads none of its columns
    reference_values = {
        target: compute_reference_curve(fit, fit_comparator(fit, target), rows)[0]
        for target in reference_curves
    }
    return draw_response_histogram(
        response=fit.training.data.response,
        weights=fit.training.outcome_weights,
        interval=compute_mode_interval(fit, rows, critical_value),
        reference_values=reference_values,
        response_name=fit.design.formula.response,
        ax=ax,
    )


def _compute_plotted_quantile_residuals(fit: FittedModel) -> Floats | None:
    """Return the plotted rows' quantile residuals, or None for a fit saved without its CDF."""
    if not isinstance(fit.response_model.outcomes, OutcomeModel):
        return None
    rng = np.random.default_rng(fit.options.seed)
    cdf_values = Observations.from_table(fit, None).draw_levels(rng)
    return ndtri(cdf_values[select_plotted_rows(len(cdf_values))])
