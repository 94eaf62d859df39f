"""The records of a fit's options, its inference, and its values at each row."""

from pymode.estimation.kernel_fit.result import CorrectionSummary
from pymode.inference.conformal import ConformalCalibration
from pymode.inference.covariance import Covariance, TermTest
from pymode.inference.estimable import Inestimable
from pymode.inference.estimate import RowFit
from pymode.inference.fitted import SummaryStatistics
from pymode.inference.singleton_effects import SingletonEffects
from pymode.io.records.base import Record
from pymode.io.records.model import read_symmetric_matrix, write_symmetric_matrix
from pymode.options import Options
from pymode.solver.penalties import PENALTIES, Cone, Lasso, Penalty, Ridge
from pymode.solver.working_response import WorkingResponse


def write_options(options: Options) -> Record:
    """Return the record of the arguments of `modereg` that are not columns."""
    return {
        "kernel": options.kernel,
        "link": options.link,
        "modal_kernel": options.modal_kernel,
        "bandwidth": options.bandwidth,
        "lengthscale": options.lengthscale,
        "lam": options.lam,
        "debias": options.debias,
        "penalty": options.penalty,
        "response_type": options.response_type,
        "limits": options.limits,
        "dependence": options.dependence,
        "max_rank": options.max_rank,
        "seed": options.seed,
        "n_jobs": options.n_jobs,
        "progress": options.progress,
    }


def read_options(record: Record) -> Options:
    """Rebuild the options, which validates them."""
    return Options(
        kernel=record["kernel"],
        link=record["link"],
        modal_kernel=record["modal_kernel"],
        bandwidth=record["bandwidth"],
        lengthscale=record["lengthscale"],
        lam=record["lam"],
        debias=record["debias"],
        penalty=record["penalty"],
        response_type=record["response_type"],
        limits=record["limits"],
        dependence=record["dependence"],
        max_rank=record["max_rank"],
        seed=record["seed"],
        n_jobs=record["n_jobs"],
        progress=record["progress"],
    )


def write_covariance(covariance: Covariance) -> Record:
    """Return the record of the coefficients' covariance."""
    return {
        "total": write_symmetric_matrix(covariance.total),
        "sampling": write_symmetric_matrix(covariance.sampling),
        "df": covariance.df,
    }


def read_covariance(record: Record) -> Covariance:
    """Rebuild the coefficients' covariance."""
    return Covariance(
        total=read_symmetric_matrix(record["total"]),
        sampling=read_symmetric_matrix(record["sampling"]),
        df=record["df"],
    )


def write_term_test(test: TermTest) -> Record:
    """Return the record of one term's significance test."""
    return {"edf": test.edf, "statistic": test.statistic, "rank": test.rank, "pvalue": test.pvalue}


def read_term_test(record: Record) -> TermTest:
    """Rebuild one term's significance test."""
    return TermTest(
        edf=record["edf"],
        statistic=record["statistic"],
        rank=record["rank"],
        pvalue=record["pvalue"],
    )


def write_correction(correction: CorrectionSummary) -> Record:
    """Return the record of the smoothing bias correction."""
    return {"offset": correction.offset, "local_share": correction.skew_edf}


def read_correction(record: Record) -> CorrectionSummary:
    """Rebuild the smoothing bias correction."""
    return CorrectionSummary(offset=record["offset"], skew_edf=record["local_share"])


def write_inestimable(inestimable: Inestimable) -> Record:
    """Return the record of the design matrix's null space."""
    return {
        "levels": inestimable.levels,
        "relations": inestimable.relations,
        "factor_relations": inestimable.factor_relations,
        "absorbed_count": inestimable.absorbed_count,
        "absorbed_column_count": inestimable.absorbed_column_count,
    }


def read_inestimable(record: Record) -> Inestimable:
    """Rebuild the design matrix's null space."""
    return Inestimable(
        levels=record["levels"],
        relations=record["relations"],
        factor_relations=record["factor_relations"],
        absorbed_count=record["absorbed_count"],
        absorbed_column_count=record["absorbed_column_count"],
    )


def write_singleton_effects(singletons: SingletonEffects) -> Record:
    """Return the record of the effects of levels that have one row."""
    return {
        "is_singleton": singletons.is_singleton,
        "effects": singletons.effects,
        "standard_error": singletons.standard_error,
    }


def read_singleton_effects(record: Record) -> SingletonEffects:
    """Rebuild the effects of levels that have one row."""
    return SingletonEffects(
        is_singleton=record["is_singleton"],
        effects=record["effects"],
        standard_error=record["standard_error"],
    )


def write_conformal_scores(conformal: ConformalCalibration) -> Record:
    """Return the record of the held-out scores from `calibrate`."""
    return {"by": conformal.by, "levels": conformal.levels, "scores": conformal.scores}


def read_conformal_scores(record: Record) -> ConformalCalibration:
    """Rebuild the held-out scores from `calibrate`."""
    return ConformalCalibration(by=record["by"], levels=record["levels"], scores=record["scores"])


def write_summary_statistics(statistics: SummaryStatistics) -> Record:
    """Return the record of the statistics that replace the rows under ``data=False``."""
    return {
        "counts": statistics.counts,
        "modal_risk": statistics.modal_risk,
        "breakdown_point": statistics.breakdown_point,
        "notes": statistics.notes,
        "band_maxima": statistics.band_maxima,
    }


def read_summary_statistics(record: Record) -> SummaryStatistics:
    """Rebuild the statistics that replace the rows under ``data=False``."""
    return SummaryStatistics(
        counts=record["counts"],
        modal_risk=record["modal_risk"],
        breakdown_point=record["breakdown_point"],
        notes=record["notes"],
        band_maxima=record["band_maxima"],
    )


def _read_penalty(record: Record) -> Penalty:
    name = record["name"]
    if name == "ridge":
        return Ridge(strength=record["strength"])
    if name == "lasso":
        return Lasso(strength=record["strength"], atoms=record["atoms"])
    if name == "cone":
        return Cone(strength=record["strength"], constraints=record["constraints"])
    if name not in PENALTIES:
        raise ValueError(
            f"This result has the unknown penalty {name!r}. Upgrade pymode-regression to open it "
            "or, if the penalty is your own, add it to PENALTIES."
        )
    # The keys of a third-party penalty are the parameters of its constructor.
    return PENALTIES[name](**{key: value for key, value in record.items() if key != "name"})


def write_row_fit(row_fit: RowFit) -> Record:
    """Return the record of the fit at each row."""
    return {
        "weights": row_fit.case_weights,
        "penalised_coef": row_fit.penalized_coef,
        "spread": row_fit.relative_scale,
        "loo_shift": row_fit.loo_shift,
        "screened": row_fit.is_screened,
        "duals": row_fit.dual_coefs,
        "censoring_strata": row_fit.censoring_strata,
        "censored_by": row_fit.censored_by,
        "penalty": row_fit.penalty.get_state(),
        "working": {
            "fitted": row_fit.working.fitted,
            "weights": row_fit.working.weights,
            "score": row_fit.working.score,
        },
    }


def read_row_fit(record: Record) -> RowFit:
    """Rebuild the fit at each row."""
    working = WorkingResponse(
        fitted=record["working"]["fitted"],
        weights=record["working"]["weights"],
        score=record["working"]["score"],
        relative_scale=record["spread"],
    )
    return RowFit(
        case_weights=record["weights"],
        penalized_coef=record["penalised_coef"],
        relative_scale=record["spread"],
        loo_shift=record["loo_shift"],
        is_screened=record["screened"],
        dual_coefs=record["duals"],
        censoring_strata=record["censoring_strata"],
        censored_by=record["censored_by"],
        penalty=_read_penalty(record["penalty"]),
        working=working,
    )
