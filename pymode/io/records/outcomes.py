"""The record ``outcomes``: the scale, shape and support of the response's distribution."""

from pymode.distribution.support import Lattice, Support
from pymode.io.records.base import Record, convert_optional
from pymode.io.records.model import read_surface, write_surface
from pymode.noise.outcome_model import OutcomeModel
from pymode.noise.scale import ScaleModel
from pymode.noise.shape import ShapeModel
from pymode.solver.links import Link

# The key of each shape parameter's linear predictor, in the order of the shape parameters.
SHAPE_KEYS = ("skew", "background_weight", "background_location", "tail", "background_scale")


def write_scale_model(scale: ScaleModel) -> Record:
    """Return the record of the model of the peak scale."""
    return {
        "ranges": scale.bounds,
        "width": scale.typical_scale,
        "log_width": write_surface(scale.log_scale),
    }


def read_scale_model(record: Record) -> ScaleModel:
    """Rebuild the model of the peak scale."""
    return ScaleModel(
        bounds=record["ranges"],
        typical_scale=record["width"],
        log_scale=read_surface(record["log_width"]),
    )


def _write_shape_model(shape: ShapeModel) -> Record:
    record: Record = {
        "ranges": shape.bounds,
        "shift": shape.mode_shift,
        "shift_sd": shape.shift_sd,
        "is_bimodal": shape.has_secondary_mode,
        "observed_range": shape.observed_range,
        "background_offset_range": shape.background_offset_range,
    }
    for key, surface in zip(SHAPE_KEYS, shape.surfaces, strict=True):
        record[key] = write_surface(surface)
    return record


def _read_shape_model(record: Record) -> ShapeModel:
    return ShapeModel(
        bounds=record["ranges"],
        mode_shift=record["shift"],
        shift_sd=record["shift_sd"],
        has_secondary_mode=record["is_bimodal"],
        observed_range=record["observed_range"],
        background_offset_range=record["background_offset_range"],
        surfaces=tuple(read_surface(record[key]) for key in SHAPE_KEYS),
    )


def _write_lattice(lattice: Lattice) -> Record:
    return {"values": lattice.values, "positions": lattice.positions, "step": lattice.step}


def _read_lattice(record: Record) -> Lattice:
    return Lattice(values=record["values"], positions=record["positions"], step=record["step"])


def _write_support(support: Support) -> Record:
    return {
        "is_rounded": support.is_rounded,
        "is_discrete": support.is_discrete,
        "floor": support.floor,
        "cap": support.cap,
        "is_truncated": support.is_truncated,
        "inflated": support.inflated,
        "piles": support.piles,
        "lattice": convert_optional(_write_lattice, support.lattice),
    }


def _read_support(record: Record) -> Support:
    return Support(
        is_rounded=record["is_rounded"],
        is_discrete=record["is_discrete"],
        floor=record["floor"],
        cap=record["cap"],
        is_truncated=record["is_truncated"],
        inflated=record["inflated"],
        piles=record["piles"],
        lattice=convert_optional(_read_lattice, record["lattice"]),
    )


def write_outcome_model(outcomes: OutcomeModel) -> Record:
    """Return the record of the fitted distribution. Its link is stored with the options."""
    return {
        "adjusted_values": outcomes.adjusted_values,
        "residual_range": outcomes.residual_range,
        "follow_up": outcomes.follow_up,
        "mode_offset": outcomes.mode_offset,
        "knows_scale": outcomes.has_scale_inputs,
        "knows_shape": outcomes.has_shape_inputs,
        "scale": write_scale_model(outcomes.scale),
        "shape": _write_shape_model(outcomes.shape),
        "support": _write_support(outcomes.support),
        "inflations": [write_surface(surface) for surface in outcomes.inflations],
        "adjustments": [write_surface(surface) for surface in outcomes.adjustments],
    }


def read_outcome_model(record: Record, link: Link) -> OutcomeModel:
    """Rebuild the fitted distribution."""
    return OutcomeModel(
        link=link,
        adjusted_values=record["adjusted_values"],
        residual_range=record["residual_range"],
        follow_up=record["follow_up"],
        mode_offset=record["mode_offset"],
        has_scale_inputs=record["knows_scale"],
        has_shape_inputs=record["knows_shape"],
        scale=read_scale_model(record["scale"]),
        shape=_read_shape_model(record["shape"]),
        support=_read_support(record["support"]),
        inflations=tuple(read_surface(surface) for surface in record["inflations"]),
        adjustments=tuple(read_surface(surface) for surface in record["adjustments"]),
    )
