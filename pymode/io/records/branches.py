"""The records in ``cells``: the branches of `multimodereg` for one combination of levels."""

from pymode.io.records.base import Record, convert_optional
from pymode.io.records.model import read_surface, write_surface
from pymode.multimodal.branch_curves import BranchCurve
from pymode.multimodal.branches import Branches
from pymode.multimodal.cells import Cell


def _write_branch_grid(branches: Branches) -> Record:
    return {
        "anchors": branches.anchors,
        "step": branches.step,
        "lengthscales": branches.lengthscales,
        "centre": branches.center,
        "scale": branches.scale,
        "bandwidth": branches.bandwidth,
        "stretches": branches.lengthscale_factors,
        "planes": branches.planes,
        "probability": branches.probability,
        "density": branches.density,
        "spread": branches.spread,
        "scores": branches.calibration_scores,
        "score_mass": branches.calibration_cdf,
    }


def _read_branch_grid(record: Record) -> Branches:
    return Branches(
        anchors=record["anchors"],
        step=record["step"],
        lengthscales=record["lengthscales"],
        center=record["centre"],
        scale=record["scale"],
        bandwidth=record["bandwidth"],
        lengthscale_factors=record["stretches"],
        planes=record["planes"],
        probability=record["probability"],
        density=record["density"],
        spread=record["spread"],
        calibration_scores=record["scores"],
        calibration_cdf=record["score_mass"],
    )


def _write_branch_curve(curve: BranchCurve) -> Record:
    return {
        "centre": curve.center,
        "df": curve.df,
        "leads": curve.replaces_planes,
        "surface": write_surface(curve.surface),
    }


def _read_branch_curve(record: Record) -> BranchCurve:
    return BranchCurve(
        center=record["centre"],
        df=record["df"],
        replaces_planes=record["leads"],
        surface=read_surface(record["surface"]),
    )


def write_cell(cell: Cell) -> Record:
    """Return the record of one combination of levels, with its branches and any curves."""
    curves = None
    if cell.curves is not None:
        curves = [convert_optional(_write_branch_curve, curve) for curve in cell.curves]
    return {"levels": cell.levels, "branches": _write_branch_grid(cell.branches), "curves": curves}


def read_cell(record: Record) -> Cell:
    """Rebuild one combination of levels, with its branches and any curves."""
    curves: list[BranchCurve | None] | None = None
    if record["curves"] is not None:
        curves = [convert_optional(_read_branch_curve, curve) for curve in record["curves"]]
    return Cell(
        levels=record["levels"], branches=_read_branch_grid(record["branches"]), curves=curves
    )
