"""Expands a config into its trials, and checks every one."""

from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from pathlib import Path
from typing import Any

from ortsweep.config import keys
from ortsweep.config.extent import check_extent
from ortsweep.config.identity import digest_of
from ortsweep.config.losses import is_function
from ortsweep.config.parse import parse
from ortsweep.config.resolve import Idle, resolve
from ortsweep.config.search import Sweep
from ortsweep.config.secrets import hide_secrets
from ortsweep.config.values import flatten, is_blank, show, typed
from ortsweep.errors import Impossible, UserError
from ortsweep.memory.capacity import Capacity
from ortsweep.store.migrate import current_config
from ortsweep.store.sources import check_sources
from ortsweep.sweep.mixed_sources import keys_for_other_sources
from ortsweep.sweep.plan import Plan, Skipped
from ortsweep.sweep.points import points_of
from ortsweep.sweep.rounds import sound_draws
from ortsweep.sweep.space import Point
from ortsweep.sweep.study import starting_count, studies_of
from ortsweep.sweep.trial import Trial


def plan_sweep(
    config: Mapping[str, Any],
    overrides: Mapping[str, Any] = {},
    check: Callable[[Trial], object] | None = None,
    capacity: Capacity | None = None,
    settled: Container[str] = (),
) -> Plan:
    """Expands a config into its trials, and checks each.

    `overrides` is the part of `config` that was given on the command line. It overrides the sweep too.

    `check` may raise Impossible for a trial that the machines cannot run. `settled` names the trials that this run has
    finished with, from whose scores TPE goes on even if they failed.
    """
    config = current_config(safe_to_store(config))
    plan = _expand(config, overrides, check, capacity, {})
    start = starting_count(parse({"sweep": config.get("sweep")}).sweep.sample) if plan.studies else 0
    sound = {study.id: sound_draws(plan, study, start, settled) for study in plan.studies}
    if all(sound[study.id] == len(study.draws) for study in plan.studies):
        return plan
    return _expand(config, overrides, check, capacity, sound)


def safe_to_store(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config less the secrets in its URLs."""
    check_extent(config, "The config")  # --config and an including workflow give values that no file has held
    return hide_secrets(dict(config))


def _expand(
    config: Mapping[str, Any],
    overrides: Mapping[str, Any],
    check: Callable[[Trial], object] | None,
    capacity: Capacity | None,
    most_draws: Mapping[str, int],
) -> Plan:
    sweep = parse({"sweep": config.get("sweep")}).sweep
    ranking = sweep.model_dump(include={"metric", "direction"}, exclude_unset=True)
    base = _ready_for_layouts({**config, "sweep": ranking}, sweep)
    _check_search(sweep)
    has_bfloat16 = bool(capacity and capacity.gpus_have_bfloat16)
    pinned, with_stage_3 = flatten(overrides), typed(keys.get(base, "deepspeed_zero.stage")) == 3
    points, studies = points_of(sweep, pinned, with_stage_3), []
    if sweep.sample.method == "tpe":
        output_dir = Path(parse({"output_dir": config.get("output_dir")}).output_dir)
        studies = studies_of(sweep, base, pinned, with_stage_3, output_dir, most_draws, has_bfloat16)
        points = [point for _, draws in studies for seeds in draws for point in seeds] or points

    trials: dict[str, Trial] = {}
    origins: dict[str, Point] = {}
    names: dict[str, str] = {}  # of the trials, by a digest of their point
    skipped: dict[str, Skipped] = {}
    idle_in: Counter[str] = Counter()
    set_in: Counter[str] = Counter()
    examples: dict[str, tuple[Idle, Any]] = {}
    for point, unmeant in zip(points, keys_for_other_sources(base, points), strict=True):
        try:
            given = parse(keys.overridden(base, point | dict.fromkeys(unmeant)))
            settings, idle, chosen = resolve(given, has_bfloat16)
            trial = Trial(settings, chosen)
            check_sources(trial.settings, trial.paths)
            if check:
                check(trial)
        except Impossible as error:
            name = f"skipped-{digest_of(typed(point))}"
            skipped[name] = Skipped(name, typed(point), str(error))
            continue
        except UserError as error:
            raise _at(point, base, str(error)) from None
        _check_distinct(trials.setdefault(trial.name, trial), trial)
        origins[trial.name] = point
        if studies:
            names[digest_of(point)] = trial.name

        values = keys.changed(given.model_dump())
        set_in.update(values.keys())
        idle_in.update({setting.key for setting in idle})
        examples = {setting.key: (setting, values.get(setting.key)) for setting in reversed(idle)} | examples

    if not trials:
        first = next(iter(skipped.values()))
        raise _at(first.point, base, "No point of the sweep is possible. " * (len(skipped) > 1) + first.reason)
    warnings = _report_idle(example for key, example in examples.items() if idle_in[key] == set_in[key])
    if skipped:
        warnings.append(f"{len(skipped)} of the sweep's {len(points)} points are impossible. The summary says why.")
    for study, draws in studies:
        study.trials.extend([names[key] for key in map(digest_of, seeds) if key in names] for seeds in draws)
    if studies and sweep.sample.count <= (start := starting_count(sweep.sample)):
        warnings.append(f"TPE proposes only the points after the first {start}. Raise `sweep.sample.count`.")
    unknown = [] if any(study.missing for study, _ in studies) else [x for x in sweep.skip if x not in trials]
    warnings += [f"`sweep.skip` names {name}, which is no trial of this sweep." for name in unknown]
    for name in _left_out(trials, sweep):
        skipped[name] = Skipped(name, typed(origins[name]), "`sweep.skip` leaves it out")
        del trials[name]
    _check_ranking(trials.values(), sweep)
    return Plan(
        Path(next(iter(trials.values())).settings.output_dir),
        trials,
        _sharing(trials.values()),
        list(dict.fromkeys(key for point in points for key in point)),
        list(skipped.values()),
        sorted(set(sweep.halving.stops)),
        sweep.halving.keep,
        warnings,
        capacity,
        studies=[study for study, _ in studies],
        best_layouts=sweep.best_layouts,
        is_asynchronous=sweep.halving.asynchronous,
    )


def _check_search(sweep: Sweep) -> None:
    is_tpe = sweep.sample.method == "tpe"
    if not is_tpe and sweep.sample.round_size != keys.DEFAULTS["sweep.sample.round_size"]:
        raise UserError("`sweep.sample.round_size` has no effect without `sweep.sample.method: tpe`. Remove it.")
    if is_tpe and not sweep.sample.space:
        raise UserError("`sweep.sample.method: tpe` needs a `space` and a `count`. Give them.")
    if sweep.halving.asynchronous and not sweep.halving.stops:
        raise UserError("`sweep.halving.asynchronous` has no effect without `sweep.halving.stops`. Give those.")
    if sweep.best_layouts and not sweep.layouts:
        raise UserError("`sweep.best_layouts` has no effect without `sweep.layouts`. Set those, or remove it.")
    if sweep.best_layouts and is_tpe:
        raise UserError("`sweep.best_layouts` needs all trials at the start, and TPE adds them in rounds. Drop one.")


def _left_out(trials: Mapping[str, Trial], sweep: Sweep) -> list[str]:
    """All seeds of a point go, since the mean of those that happened to work would flatter it."""
    points = {trials[name].identity.point for name in sweep.skip if name in trials}
    names = [name for name, trial in trials.items() if points and trial.identity.point in points]
    if len(names) == len(trials):
        raise UserError(f"{show('sweep.skip', sweep.skip)} leaves no trial. Remove a name.")
    return names


def _ready_for_layouts(base: dict[str, Any], sweep: Sweep) -> dict[str, Any]:
    if not sweep.layouts:
        return base
    swept = {*flatten(sweep.grid), *(key for trial in sweep.trials for key in flatten(trial))}

    def is_given(key: str) -> bool:
        return key in swept or not is_blank(keys.get(base, key))

    has_default = is_given("model.huggingface") and not is_given("batch_size")
    if not (is_given("global_batch_size") or has_default):
        raise UserError("`sweep.layouts` compares layouts at one `global_batch_size`. Set it.")
    if is_given("num_train_steps"):
        raise UserError(
            "`num_train_steps` gives each of `sweep.layouts` another length. Use `num_updates` or `num_epochs`."
        )
    backend = "sharding.communication_backend"
    needs_backend = max(sweep.layouts) > 1 and is_blank(keys.get(base, backend)) and not typed(base.get("use_nccl"))
    return keys.overridden(base, {backend: "gloo"}) if needs_backend else base  # which ZeRO wants named


def _sharing(trials: Collection[Trial]) -> dict[str, dict[str, str]]:
    sharing: dict[str, dict[str, str]] = {"data": {}, "models": {}, "artifacts": {}, "guards": {}}
    for trial in trials:
        if trial.inputs.data.converted:
            sharing["data"][trial.inputs.data.converted.name] = trial.name
        if not trial.settings.model_path:
            sharing["models"][trial.inputs.model.parent.name] = trial.name
        sharing["artifacts"][trial.inputs.artifacts.name] = trial.name
    # The last one stands for the others, so that is the most demanding.
    for trial in sorted(
        trials, key=lambda each: (not each.settings.allow_mismatch, ["cpu", "auto", "cuda"].index(each.settings.device))
    ):
        sharing["guards"][trial.inputs.verdict.stem] = trial.name
    return sharing


def _check_ranking(trials: Collection[Trial], sweep: Sweep) -> None:
    if len({trial.settings.metric for trial in trials}) > 1:
        raise UserError(
            "Only some trials have test or validation data, or are speed tests, so they cannot be ranked. "
            "Set `sweep.metric: train_loss`."
        )
    units = {(each.settings.loss, bool(keys.get(each.config, "data.standardize_labels"))) for each in trials}
    if len(units) > 1 and next(iter(trials)).settings.metric.name.endswith("_loss"):
        raise UserError(
            "The trials differ in `loss` or `data.standardize_labels`, so their losses cannot be compared. "
            "Set `sweep.metric` to a figure such as rmse or accuracy."
        )
    first = next(iter(trials))
    scaling, example = list(first.settings.loss_rules.scaling_args), next(iter(first.settings.loss_rules.figures), "")
    if is_function(first.settings.loss):  # any of its arguments may
        example = "rmse or accuracy"
        scaling = sorted({name for each in trials for name in each.settings.loss_args})
    for name in scaling if first.settings.metric.name.endswith("_loss") else ():
        if len({repr(each.settings.loss_args.get(name)) for each in trials}) > 1:
            raise UserError(
                f"The trials differ in `loss_args.{name}`, so their losses cannot be compared. "
                f"Set `sweep.metric` to a figure such as {example}."
            )
    if (
        first.settings.metric.name.endswith("reward_margin")
        and len({x.settings.loss_args.get("beta") for x in trials}) > 1
    ):
        raise UserError(
            "`reward_margin` grows with `loss_args.beta`, in which the trials differ. Rank by ranked_right."
        )
    windows = {(keys.get(each.config, "data.context"), keys.get(each.config, "data.stride")) for each in trials}
    task = first.settings.model.task_rules
    if task and task.has_windows and len(windows) > 1 and first.settings.metric.name.endswith("_loss"):
        raise UserError(
            "The trials differ in `data.context` or `data.stride`, so their losses are means over other windows "
            f"and cannot be compared. Set `sweep.metric` to {' or '.join(task.figures)}."
        )
    shaping = {"label_smoothing", "class_weights", "loss_args"}
    targets = {digest_of(each.settings.model_dump(include=shaping)) for each in trials}
    if len(targets) > 1 and first.settings.metric.name == "train_loss":
        raise UserError(
            "The trials differ in `label_smoothing`, `class_weights` or `loss_args`, so their training losses cannot "
            "be compared. Rank them on test or validation data."
        )
    is_by_batch = first.settings.loss_rules.grows_with_batch and first.settings.metric.name == "train_loss"
    if is_by_batch and len({each.settings.global_batch_size for each in trials}) > 1:
        raise UserError(
            f"The trials differ in `global_batch_size`, with which {show('loss', first.settings.loss)} grows, so their "
            "training losses cannot be compared. Hold out test data, and leave `sweep.metric` at test_loss."
        )
    if len({trial.settings.retention.keep_trials for trial in trials}) > 1:
        raise UserError("`retention.keep_trials` cannot be swept, since all trials share it. Set it outside `sweep`.")
    stops = show("sweep.halving.stops", sweep.halving.stops)
    if not sweep.halving.stops and sweep.halving.keep != keys.DEFAULTS["sweep.halving.keep"]:
        raise UserError("`sweep.halving.keep` has no effect without `sweep.halving.stops`. Set them, or remove it.")
    if sweep.halving.stops and any(trial.settings.is_perf_test for trial in trials):
        raise UserError(f"{stops} needs checkpoints, and `is_perf_test: true` keeps none. Drop one.")
    if sweep.halving.stops and first.settings.metric.name in ("samples_per_second", "peak_memory_mb"):
        raise UserError(
            f"{stops} ranks by how well trials learn, not by `{first.settings.metric.name}`. Use `is_perf_test`."
        )


def _at(point: Point, base: Mapping[str, Any], message: str) -> UserError:
    if point and not _is_base_error(base, message):
        message += f" (In the sweep's point {', '.join(map(show, point, point.values()))}.)"
    return UserError(message)


def _is_base_error(base: Mapping[str, Any], message: str) -> bool:
    """Whether the config has the same mistake without the sweep, in which case naming a point would mislead."""
    try:
        trial = Trial.from_config(dict(base))
        check_sources(trial.settings, trial.paths)
    except UserError as base_error:
        return str(base_error) == message
    return False


def _check_distinct(first: Trial, second: Trial) -> None:
    if first is second:
        return
    for key in keys.DEFAULTS:
        one, other = keys.get(first.config, key), keys.get(second.config, key)
        if one != other:
            raise UserError(
                f"The sweep tries {show(key, one)} and {show(key, other)}, which train the same weights. "
                "Set the key outside `sweep`."
            )


def _report_idle(never_used: Iterable[tuple[Idle, Any]]) -> list[str]:
    warnings = []
    for setting, value in never_used:
        message = f"{show(setting.key, value)} has no effect {setting.reason}."
        if not setting.switched_off:
            raise UserError(f"{message} Remove it.")
        warnings.append(message)
    return warnings
