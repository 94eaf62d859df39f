"""Readers require every key of the format, and ignore keys that they do not know."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pymode
from pymode import modereg, multimodereg

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"
# The keys inside these values belong to the user's data, to patsy or to a term, not to the schema.
OPAQUE_KEYS = {
    "columns", "contrasts", "counts", "effects", "factor_relations", "is_singleton", "kinds",
    "levels", "orders", "origins", "ranges", "role_names", "roles", "terms", "transforms",
    "variables",
}  # fmt: skip


def restore_result(result_class, state):
    result = object.__new__(result_class)
    result.__setstate__(state)
    return result


def iter_schema_keys(node):
    """Yield each (record, key) of an encoded tree, visiting only the first item of a list."""
    if isinstance(node, list) and node:
        yield from iter_schema_keys(node[0])
    elif isinstance(node, dict) and "kind" not in node:
        for key, value in list(node.items()):
            yield node, key
            if key not in OPAQUE_KEYS:
                yield from iter_schema_keys(value)


def assert_every_key_is_required(result, sample_key):
    """Delete each key in turn. `sample_key` is one that the traversal must reach."""
    state = result.__getstate__()
    checked_keys = set()
    for record, key in iter_schema_keys(state["contents"]):
        value = record.pop(key)
        with pytest.raises(ValueError, match=f"required key '{key}' is missing"):
            restore_result(type(result), state)
        record[key] = value
        checked_keys.add(key)
    assert sample_key in checked_keys


def test_modereg_keys_are_required(additive_data):
    data = additive_data.assign(y=np.round(additive_data.y))
    result = modereg("y ~ s(z) + (1 | g)", data).calibrate(data)
    assert_every_key_is_required(result, sample_key="positions")


def test_multimodereg_keys_are_required(linear_data):
    assert_every_key_is_required(multimodereg("y ~ x", linear_data), sample_key="score_mass")


def test_keys_without_rows_are_required(linear_data, tmp_path):
    modereg("y ~ x", linear_data).save(tmp_path / "fit", data=False)
    assert_every_key_is_required(pymode.load(tmp_path / "fit"), sample_key="band_maxima")


def test_legacy_noise_keys_are_required():
    result = pymode.load(SAVED_DIRECTORY / "format5-piles.pymode")
    assert_every_key_is_required(result, sample_key="is_tail")


def test_unknown_keys_are_ignored_and_unknown_terms_refused(sine_data):
    result = modereg("y ~ s(x)", sine_data)
    state = result.__getstate__()
    term = state["contents"]["curve"]["model"]["terms"][1]
    for record in (state["contents"], state["contents"]["options"], term):
        record["future_key"] = 1
    assert_array_equal(restore_result(pymode.ModalResults, state).predict(), result.predict())
    term["type"] = "wavelet"
    with pytest.raises(ValueError, match="unknown kind 'wavelet'"):
        restore_result(pymode.ModalResults, state)


@pytest.mark.parametrize(
    ("term_index", "key"), [(0, "kept"), (1, "count"), (2, "lam"), (2, "offset")]
)
def test_missing_term_key_is_named(additive_data, term_index, key):
    state = modereg("y ~ x + (1 | g) + s(z)", additive_data).__getstate__()
    term = state["contents"]["curve"]["model"]["terms"][term_index]
    del term[key]
    with pytest.raises(ValueError, match=f"{term['type']} term .* lacks the required key '{key}'"):
        restore_result(pymode.ModalResults, state)
