"""Every kind of term, crossed with every link and output."""

from itertools import cycle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import compute_rmse

import pymode
from pymode import modereg
from pymode.sklearn import ModalRegressor
from pymode.solver.links import LINKS

# Each term, and a true effect that it can represent.
TERM_EFFECTS = {
    "s(x, period=1)": lambda data: np.sin(2 * np.pi * data.x),
    "s(x, bs='cc', by=g)": lambda data: np.cos(2 * np.pi * data.x) * (data.g == "b"),
    "s(x, shape='increasing')": lambda data: 2 * data.x**2,
    "s(x, shape='concave', by=g, k=8)": lambda data: -6 * (data.x - 0.5) ** 2,
    "te(x, z, by=w)": lambda data: 3 * data.x * data.z * data.w,
    "ti(x, z, by=g, k=12)": lambda data: 6 * (data.x - 0.5) * (data.z - 0.5),
    "(1 + x | k)": lambda data: np.sin(3 * data.k) * (1 - data.x) + data.x * np.cos(2 * data.k),
    "(0 + g | k)": lambda data: np.sin(3 * data.k) * (data.g == "a"),
    "offset(2 * z) + s(x) | k": lambda data: 2 * data.z + np.sin(3 * data.k) + data.x,
}


@pytest.mark.slow
@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("term", TERM_EFFECTS)
def test_every_term_and_link_supports_all_outputs(additive_data, rng, tmp_path, term, link):
    linear_predictor = additive_data.w + TERM_EFFECTS[term](additive_data)
    additive_data["y"] = LINKS[link].apply_inverse(
        linear_predictor + 0.1 * rng.standard_t(4, len(additive_data))
    )
    result = modereg(f"y ~ w + {term}", additive_data, link=link, dependence="none")
    assert compute_rmse(result.predict(which="linear"), linear_predictor) < 0.07
    assert_allclose(
        LINKS[link].apply_inverse(result.predict_terms().sum(axis=1)), result.fittedvalues
    )

    assert result.smooth_table.pvalue.min() < 1e-6
    assert list(result.tidy().term) == [*result.params.index, *result.smooth_table.index]
    summary_text = result.summary().as_text()
    assert all(label in summary_text for label in result.smooth_table.index)
    assert result.plot().has_data()
    assert all(ax.has_data() for ax in result.plot_terms().axes)

    new_data = additive_data[:40]
    replicates = result.bootstrap(30)
    se_ratios = replicates.predict(new_data).se / result.predict(new_data, "confidence").se
    assert 0.4 < np.median(se_ratios) < 1.4  # the sandwich includes more bias terms
    assert list(replicates.draws) == list(result.params.index)

    refitted = modereg(result.formula, additive_data, **result.settings)
    assert_allclose(refitted.predict(), result.predict(), atol=1e-5)

    limits = result.predict(new_data, "prediction")
    density = result.density(new_data, [0.5, 0.9])
    for saves_data in (True, False):
        result.save(tmp_path / "fit", data=saves_data)
        restored = pymode.load(tmp_path / "fit")
        assert restored.summary().as_text() == summary_text
        assert_allclose(restored.predict(new_data, "prediction"), limits)
        assert_allclose(restored.density(new_data, [0.5, 0.9]), density)


@pytest.mark.slow
@pytest.mark.parametrize(("term", "link"), list(zip(TERM_EFFECTS, cycle(LINKS))))
def test_sklearn_regressor_forwards_every_term_and_link(additive_data, rng, term, link):
    linear_predictor = additive_data.w + TERM_EFFECTS[term](additive_data)
    y = LINKS[link].apply_inverse(linear_predictor + 0.1 * rng.standard_t(4, len(additive_data)))
    features = additive_data.drop(columns="y")
    options = {"link": link, "bandwidth": y.std()}
    expected = modereg(f"y ~ w + {term}", features.assign(y=y), dependence="none", **options)
    model = ModalRegressor(formula=f"~ w + {term}", **options).fit(features, y)
    assert_allclose(model.predict(features[:40]), expected.fittedvalues[:40])


@pytest.mark.slow
@pytest.mark.parametrize("term", TERM_EFFECTS)
def test_every_term_works_with_fixed_bandwidth(additive_data, rng, term):
    expected = additive_data.w + TERM_EFFECTS[term](additive_data)
    additive_data["y"] = expected + 0.1 * rng.standard_t(4, len(additive_data))
    result = modereg(f"y ~ w + {term}", additive_data, bandwidth=0.5)
    assert compute_rmse(result.predict(), expected) < 0.07
    assert_allclose(
        modereg(result.formula, additive_data, **result.settings).predict(),
        result.predict(),
        atol=1e-5,
    )
    assert result.bootstrap(50).bse["w"] == pytest.approx(result.bse["w"], rel=0.4)
