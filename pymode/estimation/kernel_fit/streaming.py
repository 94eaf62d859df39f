"""Passes over a large dataset in chunks, each preprocessed in the same way as the subsample."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from pymode.arrays import Floats, Mask, compute_effective_sample_size
from pymode.data.intervals import Intervals, ObservationScheme
from pymode.data.leverage import LeverageDetector
from pymode.data.population import get_raw_weights
from pymode.data.row_selection import PredictorRanges, mask_out_of_range, mask_point_masses
from pymode.data.sample import MAX_CASE_WEIGHT, Sample
from pymode.data.setup import FitSetup
from pymode.dependence.sampling import Clustered, Independent, Serial
from pymode.estimation.kernel_fit.screening import LeverageScreen
from pymode.formula.data_source import DataChunk, DataSource
from pymode.formula.dataset import Dataset
from pymode.options import Options


class PreparedChunk(NamedTuple):
    """A chunk of rows after preprocessing.

    Attributes
    ----------
    sample
        The standardized rows, with very large weights trimmed.
    case_weights
        The untrimmed weights. Over all the chunks of a dataset they sum to 1.
    raw_response
        The response in its original units.
    is_screened
        The rows that have zero weight because of their extreme predictors.
    series
        The order in which the rows may be serially dependent, if there is one.
    intervals
        The interval in which each response lies, or None if every response is exact.
    """

    sample: Sample
    case_weights: Floats
    raw_response: Floats
    is_screened: Mask
    series: Serial | None
    intervals: Intervals | None


@dataclass(frozen=True)
class Preprocessor:
    """Standardizes, weights and screens any rows, by rules that were fitted to a subsample.

    Attributes
    ----------
    empty_sample
        The subsample with no rows, which supplies the units and other constants.
    predictor_limits
        The range of each smooth's predictors, outside which a row gets zero weight.
    point_mass_detector
        Marks the responses that lie at a point mass or at a limit of the link.
    leverage_detector, screen
        The first marks the rows of high leverage, and the second the outliers among them.
    scheme
        Builds the intervals. If it is None all rows are exact, and those at a limit of the link
        get zero weight.
    is_ordered
        Whether the rows may be serially dependent in the order in which they are read.
    cluster_count
        The number of clusters in the whole dataset.
    total_weight
        The divisor that makes the weights of the whole dataset sum to 1.
    """

    empty_sample: Sample
    predictor_limits: PredictorRanges
    point_mass_detector: Callable[[Floats], Mask]
    leverage_detector: LeverageDetector
    screen: LeverageScreen | None
    scheme: ObservationScheme | None
    is_ordered: bool
    cluster_count: int = 0
    total_weight: float = 1.0

    def prepare_chunk(self, chunk: DataChunk) -> PreparedChunk:
        """Preprocess one chunk of a data source."""
        data = chunk.data
        model_frame = data.model_frame
        weights = get_raw_weights(data) / self.total_weight
        is_out_of_range = mask_out_of_range(model_frame, self.predictor_limits) & (weights > 0)
        weights[is_out_of_range] = 0.0
        is_kernel_row = ~self.point_mass_detector(data.response) & ~data.bounds.is_one_sided
        if self.screen is None:
            is_high_leverage = np.zeros(len(data), dtype=bool)
        else:
            is_high_leverage = self.leverage_detector(model_frame)
        sampling = Independent()
        if chunk.cluster_codes is not None:
            sampling = Clustered(chunk.cluster_codes, self.cluster_count)
        row_order = np.arange(len(data))
        sample = replace(
            self.empty_sample,
            response=self.empty_sample.units.standardize_response(data.response, model_frame),
            frame=model_frame,
            weights=weights * is_kernel_row,
            is_high_leverage=is_high_leverage,
            strata=[],
            order=row_order,
            row_indices=chunk.row_indices,
            sampling=sampling,
        )
        intervals, case_weights, is_outlier = self.select_rows(data, sample, weights)
        return PreparedChunk(
            sample=replace(sample, weights=np.minimum(case_weights, MAX_CASE_WEIGHT)),
            case_weights=case_weights,
            raw_response=data.response,
            is_screened=is_outlier | is_out_of_range,
            series=Serial(row_order) if self.is_ordered else None,
            intervals=intervals,
        )

    def select_rows(
        self, data: Dataset, sample: Sample, all_weights: Floats
    ) -> tuple[Intervals | None, Floats, Mask]:
        """Return the intervals (or None), the final case weights, and the screen's outliers.

        `sample` has the kernel fit's weights, which are zero at censored rows and point masses.
        `all_weights` includes those rows.
        """
        if self.screen is None:
            is_outlier = np.zeros(len(sample), dtype=bool)
        else:
            is_outlier = self.screen.find_outliers(sample)
        if self.scheme is None:
            return None, sample.weights * ~is_outlier, is_outlier
        intervals, is_used = self.scheme.build_intervals(data)
        return intervals, all_weights * (is_used & ~is_outlier), is_outlier

    def find_screened_rows(self, data: Dataset) -> Mask:
        """Return the mask of the rows that get zero weight because of their extreme predictors."""
        return self.prepare_chunk(DataChunk(data, 0, np.arange(len(data)), None)).is_screened


class ChunkStream(NamedTuple):
    """All the rows of a fit, as a sequence of preprocessed chunks.

    Attributes
    ----------
    preprocessor
        Prepares each chunk as the subsample's rows were prepared.
    source
        Supplies the chunks. If it is None, `subsample` has every row and is the only chunk.
    subsample
        The rows that are held in memory.
    effective_sample_size
        Kish's effective sample size of all the rows.
    """

    preprocessor: Preprocessor
    source: DataSource | None
    subsample: PreparedChunk
    effective_sample_size: float

    @classmethod
    def from_setup(
        cls,
        setup: FitSetup,
        options: Options,
        screen: LeverageScreen | None = None,
        scheme: ObservationScheme | None = None,
    ) -> ChunkStream:
        """Build the stream of a setup's rows, with any leverage screen and observation scheme."""
        data = setup.data
        row_choice = setup.row_selection
        no_rows = np.zeros(0, dtype=np.intp)
        preprocessor = Preprocessor(
            empty_sample=replace(setup.sample, sampling=Independent()).take(no_rows),
            predictor_limits=row_choice.predictor_ranges,
            point_mass_detector=partial(
                mask_point_masses,
                point_masses=row_choice.point_masses,
                limits=options.declared_limits,
                link=setup.sample.units.link,
            ),
            leverage_detector=setup.leverage_detector,
            screen=screen,
            scheme=scheme,
            is_ordered=setup.series is not None,
        )
        intervals, weights, is_outlier = preprocessor.select_rows(
            data, setup.sample, row_choice.likelihood_weights
        )
        sample = setup.sample.with_weights(weights, row_choice.likelihood_order)
        subsample = PreparedChunk(
            sample=sample.clip_weights(),
            case_weights=sample.weights,
            raw_response=row_choice.response,
            is_screened=is_outlier | row_choice.is_out_of_range,
            series=setup.series,
            intervals=intervals,
        )
        population = setup.population
        if population is None:
            return cls(
                preprocessor=preprocessor,
                source=None,
                subsample=subsample,
                effective_sample_size=compute_effective_sample_size(sample.weights),
            )
        # The subsample estimates the fraction of the total weight that preprocessing keeps.
        kept_weights = preprocessor.prepare_chunk(
            DataChunk(data, 0, sample.row_indices, None)
        ).case_weights
        kept_fraction = float(kept_weights.sum() / get_raw_weights(data).sum())
        preprocessor = replace(
            preprocessor,
            total_weight=population.total_weight * kept_fraction,
            cluster_count=population.source.cluster_count,
        )
        return cls(
            preprocessor=preprocessor,
            source=population.source,
            subsample=subsample,
            effective_sample_size=population.effective_sample_size * kept_fraction,
        )

    def reduce_chunks[Result](self, task: Callable[[PreparedChunk], Result]) -> Result:
        """Run `task` on every chunk, in one pass, and return the sum of its results."""
        if self.source is None:
            return task(self.subsample)
        return self.source.sum_over_chunks(partial(_run_on_prepared_chunk, self.preprocessor, task))


def _run_on_prepared_chunk[Result](
    preprocessor: Preprocessor, task: Callable[[PreparedChunk], Result], chunk: DataChunk
) -> Result:
    return task(preprocessor.prepare_chunk(chunk))
