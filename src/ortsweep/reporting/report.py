"""`report.html`: one file that opens offline."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import jinja2
import vl_convert

from ortsweep.files import write_text
from ortsweep.reporting.charts import PALETTE, curves
from ortsweep.reporting.results import FIGURES, Result, winner


def write_report(results: Sequence[Result], path: Path) -> None:
    templates = jinja2.Environment(loader=jinja2.PackageLoader("ortsweep", "reporting"), autoescape=True)
    templates.filters["figure"] = _figure
    best = winner(results)
    page = templates.get_template("report.html").render(
        title=", ".join(sorted({str(result.trial.settings.model_name) for result in results})),
        metric=results[0].trial.settings.sweep.metric,
        results=results,
        best=best,
        rerun=best and f"snakemake --cores all --configfile {shlex.quote(str(best.trial.config_file))}",
        figures=[name for name in FIGURES if any(result.figures[name] is not None for result in results)],
        palette=PALETTE,
        charts=curves(results),
        vega=vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;"),
    )
    write_text(path, page)


def _figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:#.4g}"
