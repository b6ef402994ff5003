"""The `ortsweep` command. It imports the library only once it has work to do."""

import argparse
import importlib.util
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ortsweep.errors import UserError, first_line
from ortsweep.job import terminal

logger = logging.getLogger("ortsweep")


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    with _printing_the_log(options.verbose):
        try:
            _check(options.configfile, options.config)
        except UserError as error:
            logger.error("%s", error)
            return 1
        except KeyboardInterrupt:
            return 130
        except Exception as error:
            logger.info("The traceback:", exc_info=True)
            logger.error("The check failed unexpectedly with %s. --verbose shows where.", first_line(error))
            return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ortsweep", description="Tools beside the ortsweep workflow.")
    summary = "Convert the data, compile the model and run one batch, without training and without touching results."
    check = parser.add_subparsers(dest="command", required=True).add_parser("check", help=summary, description=summary)
    check.add_argument("configfile", type=Path, help="the YAML file that Snakemake's --configfile would get")
    check.add_argument(
        "--config", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="overrides, as Snakemake's"
    )
    check.add_argument("--verbose", action="store_true", help="also print what the rules would log")
    return parser


def _check(path: Path, assignments: list[str]) -> None:
    from ortsweep.config import keys
    from ortsweep.config.parse import read_yaml
    from ortsweep.config.sweep import plan_sweep

    config = read_yaml(path)
    if not isinstance(config, dict):
        raise UserError(f"{path} holds no settings. Write lines such as `batch_size: 32`.")
    overrides = {}
    if assignments:
        from snakemake.cli import parse_config
        from snakemake.utils import update_config

        try:
            overrides = parse_config(assignments)
        except ValueError:
            raise UserError(
                f"--config {' '.join(assignments)} is not valid. "
                "Write KEY=VALUE, and a nested key as 'lr_params={initial_lr: 0.1}'."
            ) from None
        update_config(config, overrides)
    plan = plan_sweep(config, pinned=keys.flatten(overrides))
    for warning in plan.warnings:
        logger.warning("%s", warning)

    runtime = importlib.util.find_spec("onnxruntime")
    if not (runtime and runtime.origin and Path(runtime.origin).with_name("training").is_dir()):
        raise UserError(
            "Compiling the model needs onnxruntime-training. "
            "Install the extra `compiler`, in an environment without another onnxruntime."
        )
    from ortsweep.preflight import check_trials

    check_trials(plan.trials.values(), threads=len(os.sched_getaffinity(0)))
    terminal.info("%s is ready to train %d trial%s.", path, len(plan.trials), "s" * (len(plan.trials) > 1))


@contextmanager
def _printing_the_log(verbose: bool) -> Iterator[None]:
    """The summary goes to stdout, and warnings and errors to stderr."""
    summary, problems = logging.StreamHandler(sys.stdout), logging.StreamHandler(sys.stderr)
    summary.addFilter(lambda record: record.levelno < logging.WARNING and (verbose or record.name == terminal.name))
    problems.setLevel(logging.WARNING)
    problems.setFormatter(logging.Formatter("%(levelname)s: %(message)s"))
    level, handlers, propagate = logger.level, logger.handlers, logger.propagate
    logger.setLevel(logging.INFO)
    logger.handlers, logger.propagate = [summary, problems], False
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.handlers, logger.propagate = handlers, propagate


if __name__ == "__main__":
    sys.exit(main())
