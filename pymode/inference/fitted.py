"""The record of a fitted model: its design, options, estimate and rows."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from pymode.arrays import Floats
from pymode.data.population import get_raw_weights
from pymode.data.response import ResponseUnits
from pymode.estimation.kernel_fit.streaming import Preprocessor
from pymode.formula.dask_source import DaskSource, make_dask_error
from pymode.formula.dataset import Dataset
from pymode.formula.design import Design
from pymode.inference.conformal import ConformalCalibration
from pymode.inference.critical_values import CriticalValues
from pymode.inference.estimate import Curve, Estimate, RowFit
from pymode.inference.evaluator import ModelEvaluator
from pymode.inference.fit import compute_inference, estimate_curve, fit_dataset
from pymode.inference.response_model import ResponseModel
from pymode.inference.term_estimates import ReportedParameters
from pymode.inference.training_rows import TrainingRows
from pymode.kernels.modal import MODAL_KERNELS
from pymode.options import Options
from pymode.solver.links import LINKS
from pymode.solver.losses import ModalLoss
from pymode.solver.penalties import Ridge
from pymode.solver.working_response import WorkingResponse


class SummaryStatistics(NamedTuple):
    """The statistics of the rows that a result keeps when it does not keep the rows.

    Attributes
    ----------
    counts
        See `FittedModel.counts`.
    modal_risk, breakdown_point
        The values of the result's members of those names.
    notes
        The notes of the result's summary.
    band_maxima
        The default output of `CriticalValues.compute_band_maxima`.
    """

    counts: dict[str, int]
    modal_risk: float
    breakdown_point: float
    notes: list[str]
    band_maxima: Floats


@dataclass(frozen=True)
class FittedModel:
    """The numerical contents of a `ModalResults`.

    It is a record; `training`, `response_model`, `evaluator` and `critical_values` compute from it.
    They are cached and hold the other caches, so a copy made by `replace` starts with none.

    Exactly one of `stored_rows` and `summary_statistics` is set.

    Attributes
    ----------
    design
        The parsed formula, with the state that evaluates it on new data.
    options
        The arguments of the fit.
    estimate
        The curve, its covariance and its tests.
    role_names
        The column name of each role that was passed, such as "weights"; None for an array.
    stored_rows
        The fitted rows, and the fit at each. For a Dask frame they are a subsample, weighted to
        represent all rows.
    summary_statistics
        What summaries and simultaneous bands need if the rows are not stored.
    conformal
        The calibration of prediction intervals, after ``calibrate()``.
    partitions, preprocessor
        For a Dask frame: the frame, and the object that prepares its rows as the fit did.
    """

    design: Design
    options: Options
    estimate: Estimate
    role_names: dict[str, str | None]
    stored_rows: tuple[Dataset, RowFit] | None
    summary_statistics: SummaryStatistics | None = None
    conformal: ConformalCalibration | None = None
    partitions: DaskSource | None = None
    preprocessor: Preprocessor | None = None

    # Constructors and copies

    @classmethod
    def from_dataset(cls, data: Dataset, options: Options) -> FittedModel:
        """Fit a dataset that is in memory."""
        estimate, row_fit = fit_dataset(data, options)
        return cls(
            design=data.design,
            options=options,
            estimate=estimate,
            role_names=data.role_names,
            stored_rows=(data, row_fit),
        )

    @classmethod
    def from_partitions(cls, partitions: DaskSource, options: Options) -> FittedModel:
        """Fit a Dask frame."""
        setup, result = estimate_curve(partitions, options)
        estimate, row_fit = compute_inference(setup, result, options)
        return cls(
            design=partitions.design,
            options=options,
            estimate=estimate,
            role_names=partitions.reader.role_names,
            stored_rows=(setup.data, row_fit),
            partitions=partitions,
            preprocessor=result.preprocessor,
        )

    def drop_rows(self, summary_statistics: SummaryStatistics) -> FittedModel:
        """Return a copy that has `summary_statistics` instead of the rows."""
        # A kernel fit estimates its distribution lazily from the rows, so it must do so now.
        estimate = replace(self.estimate, outcomes=self.response_model.outcomes)
        return replace(
            self,
            estimate=estimate,
            stored_rows=None,
            summary_statistics=summary_statistics,
            partitions=None,
        )

    @cached_property
    def portable_copy(self) -> FittedModel:
        """A copy without rows that can still predict, to send to each Dask partition."""
        if not self.stored_rows:
            return self
        statistics = SummaryStatistics(
            counts=self.counts,
            modal_risk=np.nan,
            breakdown_point=np.nan,
            notes=[],
            band_maxima=self.critical_values.compute_band_maxima(),
        )
        return self.drop_rows(statistics)

    def with_rows(self, data: Dataset) -> FittedModel:
        """Return a `portable_copy` with `data`, a chunk of its fitted rows, as the stored rows.

        The result serves predictions and diagnostics. It cannot be resampled, because its working
        weights, scores and penalty are zero.
        """
        model_frame = data.model_frame
        coef = self.curve.coef
        zeros = np.zeros(len(data))
        fitted = self.curve.model.build_design_matrix(model_frame).matvec(coef)
        relative_scale: Floats = np.ones(len(data))
        if self.options.debias or self.design.spread:
            relative_scale = self.response_model.scale_model.compute_relative_scale(model_frame)
        row_fit = RowFit(
            case_weights=get_raw_weights(data),
            penalty=Ridge(np.zeros(len(coef))),
            penalized_coef=coef,
            working=WorkingResponse(
                fitted=fitted, weights=zeros, score=zeros, relative_scale=relative_scale
            ),
            relative_scale=relative_scale,
            loo_shift=zeros,
            is_screened=self.preprocessor.find_screened_rows(data)
            if self.preprocessor
            else np.zeros(len(data), dtype=bool),
            dual_coefs=[],
            censoring_strata=None,
            censored_by=[],
        )
        return replace(self, stored_rows=(data, row_fit))

    # The estimate

    @property
    def curve(self) -> Curve:
        """The linear predictor of the mode."""
        return self.estimate.curve

    @property
    def units(self) -> ResponseUnits:
        """The map from the standardized scale to the response's scale."""
        curve = self.curve
        units = ResponseUnits(
            center=curve.center,
            scale=curve.scale,
            slope=curve.slope,
            link=LINKS[self.options.link],
            offsets=self.design.formula.offsets,
        )
        singletons = self.estimate.singletons
        return units._replace(level_offsets=singletons.effects) if singletons else units

    @property
    def loss(self) -> ModalLoss:
        """The modal loss, on the standardized scale."""
        return ModalLoss(self.estimate.bandwidth, MODAL_KERNELS[self.options.modal_kernel])

    @cached_property
    def parameters(self) -> ReportedParameters:
        """The linear coefficients that are reported: all except the absorbed fixed effects."""
        return ReportedParameters.from_curve(self.curve, self.design.formula.absorbed)

    # The size of the data

    @property
    def counts(self) -> dict[str, int]:
        """The dataset's row counts, with the keys "singletons" and "support" added.

        "singletons" is the number of rows excluded as singletons, if any. "support" is the number
        of nonzero kernel coefficients under a lasso penalty.
        """
        if self.summary_statistics:
            return self.summary_statistics.counts
        counts = dict((self.partitions or self.training.data).row_counts)
        if singletons := self.estimate.singletons:
            counts["singletons"] = singletons.row_count
            counts["used"] -= singletons.row_count
        dual_coefs = (
            self.training.row_fit.dual_coefs if self.curve.model.norm.induces_sparsity else []
        )
        counts["support"] = sum(int(np.count_nonzero(dual)) for dual in dual_coefs)
        return counts

    def require_in_memory(self, feature: str) -> None:
        """Raise for a Dask frame, because `feature` needs all the rows and not a subsample."""
        if self.partitions:
            raise make_dask_error(feature)

    # Components

    @cached_property
    def training(self) -> TrainingRows:
        """The fitted rows, with their weights and residuals."""
        return TrainingRows(stored_rows=self.stored_rows, estimate=self.estimate, units=self.units)

    @cached_property
    def response_model(self) -> ResponseModel:
        """The distribution of the response about the curve."""
        return ResponseModel(
            options=self.options, estimate=self.estimate, units=self.units, training=self.training
        )

    @cached_property
    def evaluator(self) -> ModelEvaluator:
        """The predictions, with their standard errors and bands."""
        return ModelEvaluator(
            design=self.design,
            options=self.options,
            estimate=self.estimate,
            units=self.units,
            training=self.training,
            response_model=self.response_model,
        )

    @cached_property
    def critical_values(self) -> CriticalValues:
        """The multiples of the standard error that give intervals and bands."""
        statistics = self.summary_statistics
        return CriticalValues(
            covariance=self.estimate.covariance,
            seed=self.options.seed,
            stored_maxima=statistics.band_maxima if statistics else None,
            training=self.training,
            response_model=self.response_model,
        )


class HasFittedModel(Protocol):
    """A result object. Tasks for other processes take it, as a `FittedModel` cannot be pickled."""

    _fit: FittedModel
