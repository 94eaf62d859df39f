"""The migration from format 5, which supplies the keys that format 6 added.

Format 5's model of the noise is not a distribution, and cannot be converted to ``outcomes``. Its
records ``noise`` and ``calibration`` remain, also when the result is saved again, and
`LegacyOutcomes` evaluates them.

Development versions after 0.2.0 wrote some of the new keys in format 5, so a key that is present
is never overwritten.
"""

from pymode.io.records.base import Record, convert_optional


def migrate_to_format6(result_kind: str, record: Record) -> Record:
    """Return the record of format 6 for one of format 5, without modifying `record`."""
    record = record | {"design": _migrate_design(record["design"])}
    if result_kind == "multimodereg":
        return record
    added = {"kernel_scale": None, "singletons": None, "conformal": None}
    extended = {
        "options": {"response_type": "auto", "limits": "auto"} | record["options"],
        "inestimable": convert_optional(_migrate_inestimable, record["inestimable"]),
    }
    return added | record | extended


def _migrate_design(design: Record) -> Record:
    added = {"skew": None, "censored_code": 0, "is_boolean": False}
    extended = {
        "formula": _migrate_formula(design["formula"]),
        "spread": convert_optional(_migrate_formula, design["spread"]),
    }
    return added | design | extended


def _migrate_formula(formula: Record) -> Record:
    random_effects = [{"is_fixed_factor": False} | effect for effect in formula["random"]]
    return formula | {"random": random_effects}


def _migrate_inestimable(inestimable: Record) -> Record:
    added = {"factor_relations": {}, "absorbed_count": 0, "absorbed_column_count": 0}
    return added | inestimable
