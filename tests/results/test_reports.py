"""Summaries and tables."""

import html
import shutil
import subprocess

import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from statsmodels.iolib.summary2 import summary_col
from synthetic_data import MARKUP_NAME

from pymode import modereg

pytestmark = pytest.mark.filterwarnings("ignore:.*outside the range")


def test_statsmodels_compatible_methods(additive_data):
    result = modereg("y ~ x + s(z) | g", additive_data)
    new_data = additive_data[:3]
    assert result.f_test("x = 2").pvalue == pytest.approx(result.t_test("x = 2").pvalue)
    table = result.get_prediction(new_data).summary_frame(alpha=0.2)
    assert_allclose(table["mean"], result.predict(exog=new_data))
    assert_allclose(table.obs_ci_upper, result.predict(new_data, "prediction", 0.2).upper)
    assert {"s(z)", "C(g)"} < set(summary_col([result, result.update("~ x | 1")]).tables[0].index)


@pytest.mark.parametrize("formula", ["y ~ x + s(z) + g", "y ~ s(x, z) + g", "y ~ x + s(z, by=g)"])
def test_well_specified_fit_has_at_most_one_note(additive_data, formula):
    assert len(modereg(formula, additive_data).summary().notes) <= 1


def test_html_escapes_names(markup_result):
    for page in (markup_result.summary().as_html(), markup_result._repr_html_()):
        assert "<b>" not in page
        assert html.escape(MARKUP_NAME) in page


def test_latex_escapes_names(markup_result):
    latex = markup_result.summary().as_latex()
    assert r"\textless{}b\textgreater{}50\%\_\&\$" in latex
    assert r"$\sim$\#\textbackslash{}\$\}\$" in latex
    assert latex.count(r"\begin{tabular}") == 3  # each header shares its table's columns


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_latex_compiles(markup_result, tmp_path):
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "report.tex").write_text(
        f"{preamble}\n{markup_result.summary().as_latex()}\n\\end{{document}}"
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "report.tex"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 0


def test_repr_is_one_line(speed_flow_result):
    assert repr(speed_flow_result).startswith("<ModalResults: speed ~ s(flow), 1,318 rows")
    assert "\n" not in repr(speed_flow_result)


def test_tidy_glance_and_augment(additive_data):
    result = modereg("y ~ x + s(z)", additive_data.set_axis(additive_data.index + 1000))
    tidy = result.tidy().set_index("term")
    augmented = result.augment()
    assert list(tidy.index) == ["Intercept", "x", "s(z)"]
    assert_allclose(tidy.loc["x", ["conf_low", "conf_high"]], result.conf_int().loc["x"])
    assert result.glance().loc[0, ["nobs", "edf"]].tolist() == [400, result.edf]
    assert augmented.index[0] == 1000
    assert_allclose(augmented[".fitted"] + augmented[".resid"], additive_data.y)


def test_summary_col_accepts_mixed_results(additive_data):
    formula = "y ~ x + g"
    results = [smf.ols(formula, additive_data).fit(), smf.quantreg(formula, additive_data).fit()]
    result = modereg(formula, additive_data)
    table = summary_col([*results, result], stars=True, info_dict={"N": lambda r: f"{r.nobs:.0f}"})
    column = table.tables[0].iloc[:, 2]
    assert column["x"] == f"{result.params['x']:.4f}***"
    assert column["N"] == "400"
