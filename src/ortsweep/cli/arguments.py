"""The `ortsweep` command. It imports the library only once it has work to do."""

import argparse
import logging
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ortsweep.errors import UserError, first_line, message_for
from ortsweep.logs import PrintableFormatter, progress, terminal
from ortsweep.machine import usable_cpus

if TYPE_CHECKING:
    from ortsweep.slurm.site import Site
    from ortsweep.sweep.plan import Plan

logger = logging.getLogger("ortsweep")

_OF_EXTENSIONS = {
    **{name: f"lr_params.{name}" for name in ("warmup_mode", "initial_lr", "warmup_ratio", "warmup_updates", "min_lr")},
    "patience": "early_stopping.patience",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the subcommand that the arguments name, and returns its exit status."""
    own = list(sys.argv[1:] if arguments is None else arguments)
    end = own.index("--") if "--" in own and own[0] == "extend" else len(own)
    options = _parser().parse_args(own[:end], argparse.Namespace(for_snakemake=own[end + 1 :]))
    with _printing_the_log(options.verbose):
        try:
            return 1 if options.run(options) is False else 0
        except KeyboardInterrupt:
            return 130
        except BrokenPipeError:  # as after `| head`
            return 141
        except Exception as error:
            if message := message_for(error):
                logger.error("%s", message)
                return 1
            logger.info("The traceback:", exc_info=True)
            logger.error(
                "The %s command failed unexpectedly with %s. --verbose shows where.", options.command, first_line(error)
            )
            return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ortsweep", description="Tools beside the ortsweep workflow.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(run: Callable[[argparse.Namespace], bool | None]) -> Callable[..., object]:
        own = commands.add_parser(run.__name__.lstrip("_"), help=run.__doc__, description=run.__doc__)
        own.set_defaults(run=run)
        own.add_argument("--verbose", action="store_true", help="also print what the rules would log")
        return own.add_argument

    command(_init)("folder", type=Path)

    def command_on_config(run: Callable[[argparse.Namespace], None]) -> Callable[..., object]:
        add = command(run)
        add("configfile", type=Path, help="the YAML file that Snakemake's --configfile would get")
        add("--config", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="overrides, as Snakemake's")
        add("--site", type=Path, help="a cluster's file, such as slurm/site.yaml, whose nodes the trials must fit")
        return add

    command_on_config(_check)

    add = command_on_config(_plan)
    add("--ranks", type=int, required=True, help="the number of processes, which need not be at hand")
    add("--cores", type=int, help="the ranks share so many cores of this machine, as under `snakemake --cores`")
    add("--link", type=float, metavar="GBIT/S", help="the speed at which a rank can send; default: as measured")
    add("--all", action="store_true", help="print every row, and not only the fastest")

    add = command(_status)
    add("output_dir", type=Path, nargs="?", default=Path("results"), help="default: results")
    add("--follow", action="store_true", help="watch until the run has ended")

    command(_track)("output_dir", type=Path, nargs="?", default=Path("results"), help="default: results")

    add = command(_predict)
    add("folder", type=Path, help="results/best, or a trial's folder")
    add("source", type=Path, help="a file like the training data, which needs no labels")
    add("--output", type=Path, help="a CSV file; default: the standard output")
    add("--sheet", help="of a workbook; default: the one with the model's columns")
    add("--encoding", help="of text files that are not UTF-8; default: `data.encoding`")
    add("--max-new-tokens", type=int, help="the most that a language model generates; default: 256 in conversations")

    add = command(_export)
    add("trial", type=Path, help="its folder")
    add("--output", type=Path, help="a new folder; default: the trial's own")
    add("--dtype", choices=["float32", "source"], help="of the weights for transformers; default: `export_dtype`")
    add("--onnx", action="store_true", help="write model.onnx also for a Hugging Face model of over 8 GB in float32")

    add = command(_reproduce)
    add("trial", type=Path, help="its folder")
    add("--output-dir", type=Path, help="a new folder in which to keep the rerun; default: it is not kept")

    add = command(_extend)
    add("trial", type=Path, help="its folder")
    add("--updates", type=int, required=True, help="how many more")
    for name, key in _OF_EXTENSIONS.items():
        add(f"--{name.replace('_', '-')}", help=f"{key} for those updates; default: the trial's")
    return parser


def _init(options: argparse.Namespace) -> None:
    """Make a project folder, with a config and the SLURM profile."""
    from ortsweep.cli.init import init

    init(options.folder)


def _status(options: argparse.Namespace) -> None:
    """Show each trial of the latest sweep: its state, progress, score, swept values and time left."""
    from ortsweep.cli.status import status

    status(options.output_dir, options.follow)


def _track(options: argparse.Namespace) -> bool:
    """Send MLflow or Weights & Biases what they have missed of the latest sweep."""
    from ortsweep.cli.track import track

    return track(options.output_dir)


def _predict(options: argparse.Namespace) -> None:
    """Apply a trained model to new data, and write labels, probabilities, values or generated answers."""
    from ortsweep.evaluation.predict import predict

    predict(options.folder, options.source, options.output, options.sheet, options.max_new_tokens, options.encoding)


def _export(options: argparse.Namespace) -> None:
    """Write a trial's model.onnx, and for a Hugging Face model the folders that transformers and PEFT load."""
    from ortsweep.cli.export import export

    export(options.trial, options.output, options.dtype, options.onnx)


def _reproduce(options: argparse.Namespace) -> bool:
    """Train a finished trial again, and say whether the weights are identical. If not, the exit status is 1."""
    from ortsweep.cli.reproduce import reproduce

    return reproduce(options.trial, options.output_dir, usable_cpus())


def _extend(options: argparse.Namespace) -> bool:
    """Continue a finished trial from its full state, as a new trial. Arguments after -- go to Snakemake."""
    from ortsweep.cli.extend import extend

    changes = {key: value for name, key in _OF_EXTENSIONS.items() if (value := getattr(options, name)) is not None}
    return extend(options.trial, options.updates, changes, options.for_snakemake)


def _check(options: argparse.Namespace) -> None:
    """Convert the data, compile the model and run one batch, without training and without touching results."""
    plan, _ = _planned(options)

    from ortsweep.cli.check import check

    assert plan.capacity
    count = check(plan, usable_cpus(), plan.capacity)
    to_come = f" TPE will propose {plan.points_to_come} more points." * bool(plan.points_to_come)
    terminal.info("%s is ready to train %d trial%s.%s", options.configfile, count, "s" * (count > 1), to_come)


def _plan(options: argparse.Namespace) -> None:
    """Rank every layout and micro-batch of the config's first trial by its forecast speed, without running them."""
    for name in ("cores", "link"):
        if (value := getattr(options, name)) is not None and not 0 < value < math.inf:
            raise UserError(f"--{name} {value} is not valid: it must be above 0.")
    if options.cores and options.site:
        raise UserError("--cores is about this machine, and --site about a cluster. Give one.")
    sweep, site = _planned(options)

    from ortsweep.cli.plan import plan

    recipe, cores = next(iter(sweep.trials.values())), options.cores or usable_cpus()
    plan(recipe, options.ranks, cores, bool(options.cores), site, options.link, options.all)


def _planned(options: argparse.Namespace) -> tuple["Plan", "Site | None"]:
    from ortsweep.config.parse import read_yaml
    from ortsweep.memory.capacity import Capacity
    from ortsweep.slurm.geometry import geometry_of
    from ortsweep.slurm.site import read_site
    from ortsweep.sweep.expand import plan_sweep

    path = options.configfile
    config = read_yaml(path)
    if not isinstance(config, dict):
        raise UserError(f"{path} holds no settings. Write lines such as `batch_size: 32`.")
    overrides = _override(config, options.config) if options.config else {}
    site = read_site(options.site) if options.site else None
    capacity = site.capacity if site else Capacity.of_this_machine()
    plan = plan_sweep(config, overrides, partial(geometry_of, site) if site else None, capacity)
    for warning in plan.warnings:
        logger.warning("%s", warning)
    return plan, site


def _override(config: dict[str, Any], assignments: list[str]) -> dict[str, Any]:
    """Changes `config` as Snakemake's --config would, and returns the changes."""
    import yaml
    from snakemake.cli import parse_config
    from snakemake.utils import update_config

    from ortsweep.config.extent import check_extent, too_deep

    try:
        for key, _, value in (each.partition("=") for each in assignments):
            with suppress(yaml.YAMLError):  # then it is plain text
                check_extent(yaml.compose(value, yaml.SafeLoader), f"--config {key}")
        overrides: dict[str, Any] = parse_config(assignments)
    except RecursionError:
        raise too_deep("--config") from None
    except ValueError:
        raise UserError(
            f"--config {' '.join(assignments)} is not valid. "
            "Write KEY=VALUE, and a nested key as 'lr_params={initial_lr: 0.1}'."
        ) from None
    update_config(config, overrides)
    return overrides


@contextmanager
def _printing_the_log(verbose: bool) -> Iterator[None]:
    """The summary goes to stdout, and warnings and errors to stderr."""
    summary, problems = logging.StreamHandler(sys.stdout), logging.StreamHandler(sys.stderr)
    shown = terminal.name, progress.name
    summary.addFilter(lambda record: record.levelno < logging.WARNING and (verbose or record.name in shown))
    problems.setLevel(logging.WARNING)
    summary.setFormatter(PrintableFormatter())
    problems.setFormatter(PrintableFormatter("%(levelname)s: %(message)s"))
    level, handlers, propagate = logger.level, logger.handlers, logger.propagate
    logger.setLevel(logging.INFO)
    logger.handlers, logger.propagate = [summary, problems], False
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.handlers, logger.propagate = handlers, propagate
