"""The choice between a setup on all rows, and one on a subsample for a streamed fit."""

from dataclasses import replace

from pymode.data.population import SAMPLE_ROWS, draw_subsample
from pymode.data.response import validate_link_range
from pymode.data.setup import FitSetup, build_dataset_setup, create_serial_sampling
from pymode.data.singletons import exclude_singletons
from pymode.formula.dask_source import make_dask_error
from pymode.formula.data_source import DataSource, InMemorySource
from pymode.formula.dataset import Dataset
from pymode.formula.parsed_formula import Formula
from pymode.options import Options


def find_unstreamable_option(formula: Formula, options: Options) -> str:
    """Describe the option that rules out a fit from sums over chunks; "" if there is none."""
    if options.norm.penalizes_coefficients and formula.smooths:
        return f'penalty="{options.penalty}" on a smooth'
    if options.bandwidth == "auto":
        if not options.debias:
            return 'bandwidth="auto" with debias=False'
    elif isinstance(options.bandwidth, str):
        return f'bandwidth="{options.bandwidth}"'
    if options.modal_kernel == "uniform" and not options.debias:
        return 'modal_kernel="uniform" with debias=False'
    return ""


def build_fit_setup(data: Dataset | DataSource, options: Options) -> FitSetup:
    """Build the setup of a dataset in memory or of any other source, without its singleton rows.

    Above `SAMPLE_ROWS` rows, the setup holds a subsample if the fit can be streamed. Its
    `population` then gives access to all rows.
    """
    data, singletons = exclude_singletons(data)
    if isinstance(data, Dataset):
        setup = _build_in_memory_setup(data, options)
    else:
        setup = _build_out_of_core_setup(data, options)
    return replace(setup, singletons=singletons)


def _build_in_memory_setup(data: Dataset, options: Options) -> FitSetup:
    """Build the setup on a subsample if `data` is large and can be streamed, else on all rows."""
    # Without debias the fit is the exact minimizer, which needs all rows at once.
    is_streamable = options.debias and not find_unstreamable_option(data.design.formula, options)
    if data.row_counts["used"] > SAMPLE_ROWS and is_streamable:
        validate_link_range(data, options.link)  # on all rows, not only on the subsample
        order = create_serial_sampling(data).order if "time" in data.roles else None
        subsample, population = draw_subsample(InMemorySource(data, order, options.n_jobs))
        setup = build_dataset_setup(subsample, options, population)
        # Duplicates cannot be merged across chunks, so streaming needs them to be clustered.
        if not setup.row_selection.has_duplicates or "groups" in data.roles:
            return setup
    return build_dataset_setup(data, options)


def _build_out_of_core_setup(source: DataSource, options: Options) -> FitSetup:
    """Build the setup on a subsample of `source`; raise if the fit needs all rows at once."""
    if option := find_unstreamable_option(source.design.formula, options):
        raise make_dask_error(option)
    subsample, population = draw_subsample(source)
    if subsample.is_censorable and not options.debias:
        raise make_dask_error("Censoring with debias=False")
    setup = build_dataset_setup(subsample, options, population)
    if population and setup.row_selection.has_duplicates and not source.cluster_count:
        raise ValueError(
            "Many rows repeat one another, and duplicates in a Dask frame cannot be merged. Pass "
            "groups= to identify the unit of each row, or drop the duplicate rows."
        )
    return setup
