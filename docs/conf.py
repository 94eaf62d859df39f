"""Sphinx's settings for `make docs`. The site's root is the project's, so links work in both."""

import re

import pymode

project, release, root_doc = "pymode", pymode.__version__, "README"
include_patterns = ["*.md", "docs/*.md", "docs/*.rst", "vignettes/*.ipynb", "pymode/datasets/*.md"]
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title, html_show_copyright = "furo", f"pymode {release}", False
myst_heading_anchors = 3
nb_execution_mode = "off"  # `make vignettes` stores their output
default_role = "code"
autodoc_typehints, autodoc_member_order = "none", "groupwise"
autodoc_default_options = {"members": True, "inherited-members": "tuple"}
napoleon_use_ivar, napoleon_use_rtype = True, False


def add_contents(app, name, source):
    """List in the sidebar every page that the README's last section links to."""
    if name == root_doc:
        pages = re.findall(r"\]\(([\w/-]+)\.(?:md|rst|ipynb)\)", source[0].rpartition("\n## ")[2])
        for caption, is_vignette in (("Vignettes", True), ("Manual", False)):
            own = "\n".join(page for page in pages if page.startswith("vignettes") == is_vignette)
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{own}\n```\n"


def setup(app):
    app.connect("source-read", add_contents)
