"""`Summary`, which renders statsmodels tables as text, HTML or LaTeX with all names escaped."""

import html
import textwrap
from collections.abc import Callable

import numpy as np
import pandas as pd
from statsmodels.iolib import summary
from statsmodels.iolib.table import SimpleTable

TEXT_WIDTH = 78
HEADER_COLUMN_COUNT = 4  # two pairs of a name and a value in each row
MIN_PRINTED_PVALUE = 0.001
# Magnitudes in this range are rounded to integers, which avoids scientific notation.
MIN_INTEGER_FORMAT = 1e4
MAX_INTEGER_FORMAT = 1e9

LATEX_ESCAPES = str.maketrans(
    {char: "\\" + char for char in "#$%&_{}"}
    | {char: "{" + char + "}" for char in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"$\sim$",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)
HTML_STYLE = (
    "<style>.pymode table{margin:0 0 1em} .pymode th{text-align:left} "
    ".pymode tr:first-child th:not(:first-child){text-align:right} "
    ".pymode table:first-of-type tr:first-child th{text-align:left} "
    ".pymode td{text-align:right} .pymode ul{max-width:50em}</style>"
)
# Format options of SimpleTable. Its LaTeX replacements are off, since cells are already escaped.
TEXT_FORMAT = {"colsep": "  ", "table_dec_below": "=", "data_fmts": ["%s"]}
LATEX_FORMAT = {"replacements": {}, "stub": "%s", "header": "%s"}


def format_number(value: float) -> str:
    """Format `value` with at least four significant digits; NaN is the empty string."""
    if np.isnan(value):
        return ""
    if value == 0:
        return "0"
    if MIN_INTEGER_FORMAT <= abs(value) < MAX_INTEGER_FORMAT:
        return f"{value:.0f}"
    return f"{value:#.4g}".rstrip(".")


def format_pvalue(value: float) -> str:
    """Format a p-value with three decimals; NaN is the empty string."""
    if np.isnan(value):
        return ""
    return f"<{MIN_PRINTED_PVALUE}" if value < MIN_PRINTED_PVALUE else f"{value:.3f}"


def _escape_latex(text: str) -> str:
    return text.translate(LATEX_ESCAPES)


class Summary(summary.Summary):
    """The summary of a model. It prints as text, and displays as HTML in a notebook.

    Attributes
    ----------
    tables : list of SimpleTable
        A header with statistics of the whole fit, followed by the tables of terms.
    notes : list of str
        Warnings about the fit, and remarks on how to interpret the tables.
    """

    def __init__(
        self, title: str, header: dict[str, str], frames: list[pd.DataFrame], notes: list[str]
    ) -> None:
        super().__init__()
        self.title = title
        self.notes = notes
        self._header = header
        self._frames = frames
        self.tables = self._build_tables(escape=str)
        self.extra_txt = "\n".join(
            textwrap.fill(note, TEXT_WIDTH, initial_indent="- ", subsequent_indent="  ")
            for note in notes
        )

    def _build_tables(self, escape: Callable[[str], str]) -> list[SimpleTable]:
        """Return the header and the term tables, with `escape` applied to every cell."""
        term_tables = [_build_term_table(frame, escape) for frame in self._frames]
        return [_build_header_table(self._header, escape), *term_tables]

    def as_text(self) -> str:
        """Render the summary as plain text.

        Returns
        -------
        str
        """
        heading = textwrap.fill(self.title, TEXT_WIDTH)
        return "\n".join([heading, *(table.as_text() for table in self.tables), self.extra_txt])

    def as_html(self) -> str:
        """Render the summary as HTML.

        Returns
        -------
        str
            A ``div`` element that includes its style sheet.
        """
        tables = "\n".join(table.as_html() for table in self._build_tables(html.escape))
        notes = "".join(f"<li>{html.escape(note)}</li>" for note in self.notes)
        # These classes stop MathJax from parsing dollar signs in names.
        opening = f'<div class="pymode tex2jax_ignore mathjax_ignore">{HTML_STYLE}'
        title = f"<p><strong>{html.escape(self.title)}</strong></p>"
        return f"{opening}{title}{tables}<ul>{notes}</ul></div>"

    def as_latex(self) -> str:
        """Render the summary as LaTeX.

        Returns
        -------
        str
            A fragment that needs the booktabs package.
        """
        tables = [table.as_latex_tabular() for table in self._build_tables(_escape_latex)]
        title = rf"\begin{{center}}\textbf{{{_escape_latex(self.title)}}}\end{{center}}"
        notes = "".join(f"\\item {_escape_latex(note)}\n" for note in self.notes)
        return "\n".join([title, *tables, f"\\begin{{itemize}}\n{notes}\\end{{itemize}}"])

    def _repr_latex_(self) -> str:
        return self.as_latex()

    def __repr__(self) -> str:
        return self.as_text()


def _build_header_table(header: dict[str, str], escape: Callable[[str], str]) -> SimpleTable:
    """Lay out the entries of `header` two to a row."""
    cells = [escape(text) for name, value in header.items() for text in (f"{name}:", value)]
    cells += [""] * (-len(cells) % HEADER_COLUMN_COUNT)
    rows = [
        cells[start : start + HEADER_COLUMN_COUNT]
        for start in range(0, len(cells), HEADER_COLUMN_COUNT)
    ]
    table = SimpleTable(
        [row[1:] for row in rows],
        stubs=[row[0] for row in rows],
        txt_fmt=TEXT_FORMAT | {"data_aligns": "rlr", "table_dec_below": ""},
        ltx_fmt=LATEX_FORMAT | {"data_aligns": "rlr"},
    )
    for table_row in table:
        table_row[2].datatype = "stub"  # the second name in a row is styled like the first
    return table


def _build_term_table(frame: pd.DataFrame, escape: Callable[[str], str]) -> SimpleTable:
    return SimpleTable(
        [[escape(cell) for cell in row] for row in frame.to_numpy()],
        headers=[escape(name) for name in frame.columns],
        stubs=[escape(name) for name in frame.index],
        txt_fmt=TEXT_FORMAT | {"data_aligns": "r"},
        ltx_fmt=LATEX_FORMAT | {"data_aligns": "r", "header_align": "r", "empty_align": "l"},
    )
