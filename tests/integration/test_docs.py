"""The manual's examples and vignettes run, and its links, reference and constants are current."""

import ast
import re
import runpy
import sys
from dataclasses import fields
from pathlib import Path

import pytest

import pymode
from pymode.control import Control

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
REBUILD = runpy.run_path(str(ROOT / "vignettes/rebuild.py"))


def read_text(path):
    return path.read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_resolve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", read_text(page), re.S)), {})
    targets = re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", read_text(page))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_reference_lists_every_public_name():
    owners = [pymode.ModalResults, pymode.MultiModalResults]
    names = [name for owner in owners for name in dir(owner) if not name.startswith("_")]
    names += [*pymode.__all__, *pymode.datasets.__all__, *pymode.modereg.__kwdefaults__]
    reference = read_text(ROOT / "docs/reference.md")
    assert [name for name in names if not re.search(rf"[`.]{name}[`(]", reference)] == []


@pytest.mark.slow
@pytest.mark.parametrize("path", REBUILD["VIGNETTES"], ids=lambda path: path.stem)
def test_vignette_runs_and_draws(path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    outputs = [
        output for cell in REBUILD["run_notebook"](path).cells for output in cell.get("outputs", [])
    ]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert "image/png" in read_text(path)


@pytest.mark.slow
def test_demo_prints_summaries_and_saves_figure(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["demo", str(tmp_path / "demo.png")])
    runpy.run_path(str(ROOT / "vignettes/demo.py"))
    assert capsys.readouterr().out.count("Modal regression: speed ~ s(flow)") == 2
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_documented_constants_match_control():
    pages = [Path(__file__).parents[2] / "docs" / name for name in ("method.md", "smooths.md")]
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    pairs = re.findall(r"`(\w+)`\s=\s(\([-\d.,\s]+\)|[\d.]*\d)", text)
    documented = {name: ast.literal_eval(value) for name, value in pairs}
    assert documented == {field.name: field.default for field in fields(Control)}
    assert len(documented) <= 40
