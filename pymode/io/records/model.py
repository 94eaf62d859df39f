"""The records of linear predictors: their terms, coefficients and covariance matrices."""

import numpy as np

from pymode.formula.model_frame import LinearLayout, SubtermCoding
from pymode.inference.estimate import Curve
from pymode.io.records.base import Record
from pymode.matrix import FactoredMatrix, SymmetricMatrix
from pymode.noise.surface import Surface
from pymode.solver.norms import KERNEL_NORM, Norm
from pymode.terms import registry
from pymode.terms.model import AdditiveModel


def write_symmetric_matrix(matrix: SymmetricMatrix) -> Record | np.ndarray:
    """Return the record of a factored matrix. A dense matrix is stored as it is."""
    if isinstance(matrix, FactoredMatrix):
        return {"own": matrix.sparse_factor, "shared": matrix.dense_factor}
    return matrix


def read_symmetric_matrix(saved: Record | np.ndarray) -> SymmetricMatrix:
    """Rebuild a factored or dense symmetric matrix."""
    if isinstance(saved, dict):
        return FactoredMatrix(sparse_factor=saved["own"], dense_factor=saved["shared"])
    return saved


def _write_coding(coding: SubtermCoding) -> Record:
    return {"factors": coding.factors, "contrasts": coding.contrasts}


def _read_coding(record: Record) -> SubtermCoding:
    return SubtermCoding(factors=record["factors"], contrasts=record["contrasts"])


def write_layout(layout: LinearLayout) -> Record:
    """Return the record of the linear columns: codings, names, and each term's column range."""
    return {
        "codings": [_write_coding(coding) for coding in layout.codings],
        "names": layout.names,
        "slices": [[name, columns.start, columns.stop] for name, columns in layout.slices.items()],
    }


def _read_layout(record: Record) -> LinearLayout:
    return LinearLayout(
        codings=[_read_coding(coding) for coding in record["codings"]],
        names=record["names"],
        slices={name: slice(start, stop) for name, start, stop in record["slices"]},
    )


def _write_model(model: AdditiveModel) -> Record:
    return {
        "terms": [term.to_state() for term in model.terms],
        "layout": write_layout(model.layout),
    }


def _read_model(record: Record, norm: Norm) -> AdditiveModel:
    layout = _read_layout(record["layout"])
    terms = [registry.restore_term(state, layout) for state in record["terms"]]
    return AdditiveModel(terms, norm)


def write_curve(curve: Curve) -> Record:
    """Return the record of the mode's linear predictor."""
    return {
        "coef": curve.coef,
        "centre": curve.center,
        "scale": curve.scale,
        "slope": curve.slope,
        "model": _write_model(curve.model),
    }


def read_curve(record: Record, norm: Norm) -> Curve:
    """Rebuild the mode's linear predictor; `norm` is the one that ``penalty=`` selected."""
    return Curve(
        coef=record["coef"],
        center=record["centre"],
        scale=record["scale"],
        slope=record["slope"],
        model=_read_model(record["model"], norm),
    )


def write_surface(surface: Surface) -> Record:
    """Return the record of an auxiliary linear predictor, such as that of the log scale."""
    return {
        "coef": surface.coef,
        "covariance": write_symmetric_matrix(surface.covariance),
        "model": _write_model(surface.model),
    }


def read_surface(record: Record) -> Surface:
    """Rebuild an auxiliary linear predictor, which always has the default norm."""
    return Surface(
        coef=record["coef"],
        covariance=read_symmetric_matrix(record["covariance"]),
        model=_read_model(record["model"], KERNEL_NORM),
    )
