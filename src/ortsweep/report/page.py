"""`report.html`: one file that opens offline."""

import logging
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from ortsweep.config.metrics import OF_TRAINING, on_validation_data, shown_figures
from ortsweep.errors import UserError
from ortsweep.files import write_text
from ortsweep.report import charts
from ortsweep.report.answers import REMEDY, lacks_answers, stored_answers
from ortsweep.report.bundle import vega_bundle
from ortsweep.report.findings import importances, remarks_on_ranking
from ortsweep.report.layouts import compare_layouts
from ortsweep.report.leaderboard import Entry, all_results, read_leaderboard, winner
from ortsweep.report.results import extension_results, figures_of
from ortsweep.report.summary import write_best, write_summary
from ortsweep.report.warnings import warnings_of
from ortsweep.store import records
from ortsweep.store.compiled import is_language_model
from ortsweep.store.description import is_for_chat, read_description
from ortsweep.store.paths import CONFIG
from ortsweep.sweep.plan import Plan

logger = logging.getLogger(__name__)

_SECONDARY = ("validation_perplexity", "validation_macro_f1", "validation_mae", "validation_r2")
_LOG_CHARACTERS, _MOST_LOGS, _MOST_CLASSES = 3000, 50, 30


def write_report(plan: Plan) -> None:
    """Writes `report.html` into the sweep's output folder."""
    with plan.product("report").making():
        best = winner(entries := read_leaderboard(plan))
        _write_page(entries, plan, stored_answers(best.trial) if best and best.trial else {})


def _write_page(entries: list[Entry], plan: Plan, generated: dict[str, Any], is_delivered: bool = True) -> None:
    metric, results, best = plan.metric, all_results(entries), winner(entries)
    layouts = compare_layouts(results)
    trials = [each.trial for each in results if each.trial and each.score is not None]
    with_lamb = next((each for each in trials if each.settings.update_rule.has_trust_ratios), None)
    measured = [name for name in figures_of(results) if any(each.found.get(name) is not None for each in results)]
    fitting = shown_figures(measured, any(is_language_model(x.inputs.artifacts, x.settings.model.task) for x in trials))
    shown = [name for name in measured if (name in fitting and name not in _SECONDARY) or name == metric.name]
    leading = [name for name in measured if name != metric.name and on_validation_data(name) == metric.name]
    confusion = best and best.found.get("confusion")
    description = read_description(best.trial.inputs.data.converted) if best and best.trial else {}
    classes = description.get("classes")

    templates = jinja2.Environment(loader=jinja2.PackageLoader("ortsweep", "report"), autoescape=True)
    templates.filters |= {"figure": _figure, "words": _words, "shell": lambda path: shlex.quote(str(path))}
    page = templates.get_template("report.html").render(
        title=", ".join(sorted({str(trial.settings.model_name) for trial in plan.trials.values()})),
        plan=plan,
        metric=metric,
        entries=entries,
        results=results,
        best=best,
        is_delivered=is_delivered,
        keys=[key for key in plan.swept_keys if key != "seed"],
        figures=sorted(shown, key=lambda name: (name != metric.name, name not in leading)),
        doubts=_doubts(plan),
        warnings=warnings_of(plan),
        remarks=remarks_on_ranking(entries, plan),
        importances=importances(entries, plan),
        extensions=extension_results(plan, checks_sources=True),
        generated=generated,
        conversations=description["rows"] if is_for_chat(description) else {},
        layouts=layouts,
        with_lamb=with_lamb,
        confusion=confusion if confusion and len(confusion) <= _MOST_CLASSES else None,
        classes=classes if classes and confusion and len(classes) == len(confusion) else range(_MOST_CLASSES),
        logs={each.name: _end_of(each.log) for each in [each for each in results if each.log][:_MOST_LOGS] if each.log},
        palette=charts.PALETTE,
        charts={
            "curves": charts.curves(entries),
            "keys": charts.metric_by_key(entries, plan),
            "layouts": charts.layout_bars(layouts),
            "ratios": charts.trust_ratios(with_lamb) if with_lamb else [],
        },
        vega=vega_bundle(),
    )
    write_text(plan.output_dir / "report.html", page)


def report_despite_failures(plan: Plan, due: Mapping[str, str], may_replace_best: bool = True) -> bool:
    """If a trial has no result or none has won, writes the summary and the report, and returns True.

    The rules for those do not run then, since Snakemake runs nothing downstream of a failed job. `due` is as from
    `due_trials`. A winner so far fills `best/` if that is empty, or if all other trials have had their turn.
    If only the job for the answers has failed, it writes just the report.
    """
    entries = read_leaderboard(plan, due)
    if winner(entries) and not plan.points_to_come and all(each.has_ended for each in all_results(entries)):
        if lacks_answers(plan) and not plan.product("summary").fault() and plan.product("report").fault():
            _write_page(entries, plan, {"obstacle": f"Their job did not end. {REMEDY}"})
            logger.warning("%s has all but the winner's answers.", plan.output_dir / "report.html")
        return False
    write_summary(entries, plan)
    may_replace_best &= not plan.points_to_come and "waiting" not in {each.status for each in all_results(entries)}
    if is_delivered := bool(winner(entries)) and (may_replace_best or not (plan.output_dir / "best" / CONFIG).exists()):
        try:
            write_best(entries, plan)
        except UserError as error:  # with conda, this process may lack transformers
            is_delivered = False
            logger.warning("best/ stays as it was. %s", error)
    _write_page(entries, plan, {}, is_delivered)
    return True


def _doubts(plan: Plan) -> list[str]:
    """What the guard found wrong and was told to allow, or could not check."""
    paths = dict.fromkeys(trial.inputs.verdict for trial in plan.trials.values())
    verdicts = list(map(records.read_if_whole, paths))
    allowed = "`allow_mismatch: true` let a model train that is not the original."
    found = [f"{allowed} {each['difference']}" for each in verdicts if each.get("difference")]
    found += [f"The gradients were not checked, because {x['unchecked']}." for x in verdicts if x.get("unchecked")]
    return list(dict.fromkeys(found))


def _end_of(log: Path) -> str:
    return log.read_text(errors="replace")[-_LOG_CHARACTERS:]


def _words(name: str) -> str:
    says_where = name in OF_TRAINING or name.startswith(("validation_", "test_"))
    return ("test " * (not says_where) + name).replace("_", " ")


def _figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:#.4g}"
