"""The report in headless Chromium, which may load nothing but the file."""

import json
import re
import shutil
from pathlib import Path

import altair
import pytest

from ortsweep.cli.extend import extension_of
from ortsweep.files import read_record
from ortsweep.jobs.evaluate import evaluate
from ortsweep.jobs.train import train
from ortsweep.report.findings import remarks_on_ranking
from ortsweep.report.leaderboard import read_leaderboard
from ortsweep.report.page import write_report
from ortsweep.store import products, records
from ortsweep.sweep.plan import Plan
from support import project
from support.layouts import layout
from support.sweeps import RATE, planned, results_of, swept

MARKUP = "<img src=x onerror=alert(1)></script>"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def opened(workdir, browser):
    page, problems = browser.new_page(offline=True), []
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda dialog: problems.append(dialog.message) or dialog.dismiss())
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))

    def show(plan):
        write_report(plan)
        specifications = re.search(r'Object.entries\((\{"curves.*)\)\) \{', Path("results/report.html").read_text())[1]
        for section in json.loads(specifications).values():
            for chart in section[:1]:
                altair.Chart.validate(chart | {"data": {"values": chart["data"]["values"][:2]}})
        page.goto(Path("results/report.html").resolve().as_uri())
        page.wait_for_function(
            "[...document.querySelectorAll('.charts > div, .small > div')].every(x => x.querySelector('svg'))"
        )
        return page

    yield show
    page.close()
    assert problems == []


def column(page, table, heading):
    place = page.locator(f"#{table} thead th").all_text_contents().index(heading)
    return page.locator(f"#{table} tbody td:nth-child({place + 1})").all_text_contents()


@pytest.mark.slow
def test_plots_are_drawn_sorting_works_and_markup_stays_text(opened):
    data = project.classes(60)
    rows = (",".join([*map(str, x), f"{MARKUP}{label}"]) for x, label in zip(*data.values(), strict=True))
    Path("a.csv").write_text("\n".join([f"{MARKUP},b,c,d,e,label", *rows]))
    base = {"model": project.MLP["model"], "data": {"train": "a.csv", "validation_fraction": 0.2}, "num_updates": 6}
    trials = [{RATE: rate} for rate in (0.02, 0.1, 1e30)] + [{RATE: 0.1, "batch_size": 3}, {RATE: 0.1} | layout(dp=2)]
    settings = {"model_name": MARKUP, "global_batch_size": 8, "training_optimizer_name": "Lamb", "evaluation_period": 2}
    plan = swept(settings | {"sweep": {"trials": trials, "seeds": [0, 1]}}, base)
    page = opened(plan)

    assert (page.locator("h1").text_content(), page.locator("img").count()) == (MARKUP, 0)
    assert page.locator(".confusion thead th").all_text_contents()[1:] == [f"{MARKUP}{n}" for n in range(3)]
    assert results_of(plan)[0].name in page.locator(".winner").text_content()
    for chart, mark, count in [
        ("curves-0", "line", 4),
        ("keys-0", "symbol", 3),
        ("layouts-1", "rect", 8),
        ("ratios-0", "rect", 24),
    ]:
        assert page.locator(f"#{chart} .mark-{mark}.role-mark path").count() == count, chart
    assert all("±" in cell for cell in column(page, "leaderboard", "validation loss")[:3])
    assert sorted(column(page, "layouts", "layout")) == ["DP2, micro-batch 4", "one process, micro-batch 8"]
    assert sorted(float(x) < 1e-5 for x in column(page, "layouts", "distance from one process")) == [True, True]
    assert column(page, "layouts", "same loss until update") == ["6", "6"]
    assert sorted(column(page, "problems", "status")) == 2 * ["diverged"] + 2 * ["skipped"]

    for expected in (["0.02", "0.1", "0.1", "1e+30"], ["1e+30", "0.1", "0.1", "0.02"]):
        page.locator("#leaderboard th", has_text="initial").click()
        assert column(page, "leaderboard", RATE) == expected


def test_a_search_shows_each_point_at_every_stop_that_it_reached(opened):
    project.write_data()
    search = {"grid": {RATE: [1e-3, 0.01, 0.1, 0.5]}, "halving": {"stops": [0.3, 0.6], "keep": 0.5}}
    page = opened(swept({"sweep": search}))
    labels = [dot.get_attribute("aria-label") for dot in page.locator("#keys-0 .role-mark path").all()]
    assert [sum(stage in label for label in labels) for stage in ("after 30%", "after 60%", "at the end")] == [4, 2, 1]


def test_findings_warnings_and_extensions(opened):
    project.write_data()
    grid = {RATE: [1e-4, 0.3, 0.30001], "optimizer.max_norm": [100, 200]}
    plan = swept({"checkpoint_period": 2, "sweep": {"grid": grid, "seeds": [0, 1]}})
    best = results_of(plan)[0].trial
    (child := extension_of(best, 3, {})).freeze()
    train(child)
    evaluate(child)
    (log := Path("results/logs/export", f"{best.inputs.model.parent.name}.log")).parent.mkdir(parents=True)
    stamp = "2026-01-01 10:00:00,000"
    log.write_text(f"{stamp} INFO All is well.\n{stamp} WARNING {MARKUP}\nin two lines\n{stamp} INFO Done.\n")
    receipt = products.exported_model(best).file  # as of version 1, whose warnings are in the log
    records.write(receipt, {key: x for key, x in read_record(receipt, 2).items() if key != "warnings"})
    page = opened(Plan.latest(Path("results")))

    of_config, of_model = page.locator("#warnings li:visible").all_text_contents()
    assert ("`checkpoint_period: 2` has no effect" in of_config, of_model) == (True, f"{MARKUP}\nin two lines")
    assert column(page, "importances", "key") == [RATE, "optimizer.max_norm"]
    wide, narrow = (bar.bounding_box()["width"] for bar in page.locator("#importances .bar").all())
    assert wide > 5 * narrow
    assert "The winner ties with" in page.locator(".winner .remark").text_content()
    assert f"--configfile {best.paths.config} " in page.locator(".winner dl").text_content()
    assert [column(page, "extensions", each) for each in ("trial", "extends", "updates")] == [
        [child.name],
        [best.name],
        ["9"],
    ]
    assert float(*column(page, "extensions", "test loss")) == pytest.approx(
        project.record(child, "evaluation.json")["test_loss"], rel=1e-3
    )


@pytest.mark.parametrize(
    ("sweep", "losses", "expected"),
    [
        ({"seeds": [0, 1]}, [1.0, 1.2, 1.1, 1.3], "lead of 0.1 over .* spread over seeds, which is 0.14"),
        ({"seeds": [0, 1]}, [1.0, 1.2, 1.3, 1.5], None),
        ({"trials": [{"batch_size": 8}, {"batch_size": 4}]}, [1.0, 1.1, 1.3, 1.2], "spread over layouts, which is 0.3"),
        ({"trials": [{"batch_size": 8}, {"batch_size": 4}]}, [1.0, 1.2, 1.01, 1.21], None),
    ],
)
def test_a_lead_that_chance_can_explain(workdir, sweep, losses, expected):
    project.write_data()
    plan = planned({"global_batch_size": 8, "sweep": sweep | {"grid": {RATE: [0.1, 0.2]}}})
    for trial, loss in zip(plan.trials.values(), losses, strict=True):
        for name in (records.TRAINING, records.PERFORMANCE, records.EVALUATION):
            records.write(trial.folder / name, {"status": "completed", "reason": None, "test_loss": loss})
    remarks = remarks_on_ranking(read_leaderboard(plan), plan)
    assert [bool(re.search(expected or "^$", each)) for each in remarks] == [True] * bool(expected)


def test_without_a_winner(opened):
    project.write_data()
    assert "No trial completed," in opened(swept({RATE: 1e30})).locator(".winner").text_content()


@pytest.mark.slow
def test_500_long_trials_stay_small(opened):
    project.write_data()
    template = project.run({"evaluation_period": 1, "training_optimizer_name": "Lamb"})
    space = {RATE: {"log_uniform": [1e-5, 1]}, "optimizer.alpha": {"uniform": [0, 0.9]}}
    plan = planned({"training_optimizer_name": "Lamb", "sweep.sample": {"count": 500, "space": space}})
    Path("metrics.csv").write_text("update,loss\n" + "".join(f"{n},{1 / n}\n" for n in range(1, 20_001)))
    for number, trial in enumerate(plan.trials.values()):
        for name in ("training.json", "perf.json", "evaluations.csv", "trust_ratios.csv"):
            (trial.folder / name).hardlink_to(template.folder / name)
        (trial.folder / "metrics.csv").hardlink_to("metrics.csv")
        evaluation = records.read(template.folder / "evaluation.json") | {"test_loss": 1 + number / 500}
        records.write(trial.folder / "evaluation.json", evaluation)
    page = opened(plan)
    assert (page.locator("#leaderboard tbody tr").count(), page.locator("#keys-1 .role-mark path").count()) == (
        500,
        500,
    )
    assert Path("results/report.html").stat().st_size < 3e6
    assert page.evaluate("document.body.scrollHeight") < 3000
