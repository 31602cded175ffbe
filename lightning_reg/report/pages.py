"""Self-contained HTML pages. Users' text is escaped, in the page and in its pictures."""

import io
import warnings
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from markupsafe import Markup
from matplotlib.figure import Figure

from lightning_reg.core.files import write_text


def _svg(figure: Figure) -> Markup:
    text = io.StringIO()
    # As text, labels are drawn by the browser, which has fonts for every script.
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])


def _figure(value: Any) -> Any:
    return f"{value:.4g}" if isinstance(value, float) else "–" if value is None else value


def write_page(path: Path, template: str, **values: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")), autoescape=True
    )
    environment.filters.update(svg=_svg, figure=_figure)
    write_text(path, environment.get_template(template).render(values))
