"""Formats a table as text, Markdown, LaTeX, HTML or CSV, with the content of its cells escaped."""

import html
import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pylatexenc.latexencode import unicode_to_latex

from deap_nets.comparison.statistics import SIGNIFICANCE_LEVEL
from deap_nets.system.spreadsheets import escape_formula


@dataclass(frozen=True)
class Table:
    """Rows of which the first is the header, and sentences to go below them."""

    rows: list[list[str]]
    notes: list[str]

    def to_text(self) -> str:
        rows = [list(map(_to_single_line, row)) for row in self.rows]
        name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = [
            "  ".join([row[0].ljust(name_width), *map(str.rjust, row[1:], widths, strict=True)])
            for row in rows
        ]
        return "\n".join([*lines, "", *map(_to_single_line, self.notes)])

    def to_markdown(self) -> str:
        header, *body = (f"| {' | '.join(map(_escape_markdown, row))} |" for row in self.rows)
        rule = "|---" + "|--:" * (len(self.rows[0]) - 1) + "|"
        return "\n".join([header, rule, *body, "", *map(_escape_markdown, self.notes)])

    def to_latex(self) -> str:
        # Without the braces, a name that opens with [ or * would belong to the line before it.
        header, *body = (
            " & ".join([f"{{{_escape_latex(name)}}}", *map(_escape_latex, cells)]) + r" \\"
            for name, *cells in self.rows
        )
        return "\n".join(
            [
                r"\begin{table}",
                r"\centering\small",
                rf"\caption{{{_escape_latex(' '.join(self.notes))}}}",
                rf"\begin{{tabular}}{{l{'r' * (len(self.rows[0]) - 1)}}}",
                *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
                r"\end{tabular}",
                r"\end{table}",
            ]
        )

    def to_html(self) -> str:
        table = pd.DataFrame(self.rows[1:], columns=self.rows[0]).to_html(index=False, border=0)
        notes = "<br>".join(map(html.escape, self.notes))
        # These classes keep Jupyter from reading dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}<p>{notes}</p></div>'


def to_csv(frame: pd.DataFrame) -> str:
    """Return a frame as CSV, with names that a spreadsheet will not run."""
    names = {
        column: frame[column].map(lambda name: escape_formula(_to_single_line(name)))
        for column in frame.columns.intersection(["problem", "method"])
    }
    return frame.assign(**names).to_csv(index=False, lineterminator="\n")


def choose_number_format(values: pd.Series, digits: int = 4) -> str:
    """Return one format for a column, so that its decimal points are aligned."""
    magnitudes = values.abs()[np.isfinite(values) & (values != 0)]
    if magnitudes.empty or magnitudes.min() < 1e-3 or magnitudes.max() >= 1e9:
        return f".{digits}g"
    return f",.{max(0, digits - 1 - int(np.floor(np.log10(magnitudes.min()))))}f"


def format_p_value(p_value: float) -> str:
    """Return a p-value with two digits, and with an asterisk if it is significant."""
    return f"{p_value:.2g}{'*' if p_value < SIGNIFICANCE_LEVEL else ''}"


def _to_single_line(text: str) -> str:
    return " ".join(
        "".join(character if character.isprintable() else " " for character in text).split()
    )


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", _to_single_line(text))


def _escape_latex(text: str) -> str:
    escaped = unicode_to_latex(_to_single_line(text), unknown_char_warning=False)
    return re.sub(r"-(?=-)", "-{}", escaped).replace("|", r"{\textbar}")
