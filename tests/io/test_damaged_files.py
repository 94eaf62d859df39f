"""Loading files that were truncated or corrupted."""

import json
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pymode


@pytest.fixture
def saved_path(linear_data, tmp_path):
    pymode.modereg("y ~ x", linear_data).save(tmp_path / "result.pymode")
    return tmp_path / "result.pymode"


def test_truncated_file_error_names_path(saved_path, rng):
    content = saved_path.read_bytes()
    for length in [0, len(content) - 1, *rng.integers(len(content), size=40)]:
        saved_path.write_bytes(content[:length])
        with pytest.raises(ValueError, match=r"result\.pymode"):
            pymode.load(saved_path)


def test_flipped_bit_is_detected_or_harmless(saved_path, linear_data, rng):
    content = saved_path.read_bytes()
    expected = pymode.load(saved_path).predict(linear_data, "confidence")
    directory_start = content.index(b"PK\x01\x02")  # the zip file's central directory
    shape_digits = [match.end() for match in re.finditer(rb"'shape': \(", content)]
    positions = [
        *range(directory_start, directory_start + 56),  # its first entry
        *range(len(content) - 22, len(content)),  # its end record
        *shape_digits,
        *rng.integers(len(content), size=60),
    ]
    messages = []
    for position in positions:
        damaged = bytearray(content)
        damaged[position] ^= 1 << int(rng.integers(8))
        saved_path.write_bytes(damaged)
        try:
            result = pymode.load(saved_path)
        except ValueError as error:
            messages.append(str(error))
        else:  # zip metadata that is not read, such as a timestamp
            assert_array_equal(result.predict(linear_data, "confidence"), expected)
    assert len(messages) > len(positions) / 2
    assert all("result.pymode" in message for message in messages)


@pytest.mark.parametrize(
    "header", [[], {}, {"format": "5", "result": "modereg", "contents": {}},
               {"format": 5, "result": "modereg", "contents": {"design": None}}],
)  # fmt: skip
def test_invalid_header_error_names_path(tmp_path, header):
    np.savez(tmp_path / "other.npz", header=np.frombuffer(json.dumps(header).encode(), np.uint8))
    with pytest.raises(ValueError, match=r"other\.npz"):
        pymode.load(tmp_path / "other.npz")


def test_text_file_is_refused(tmp_path):
    (tmp_path / "fit").write_text("x,y")
    with pytest.raises(ValueError, match="not a whole file"):
        pymode.load(tmp_path / "fit")


def test_missing_file_is_not_reported_as_damaged(tmp_path):
    with pytest.raises(FileNotFoundError):
        pymode.load(tmp_path / "absent.pymode")
