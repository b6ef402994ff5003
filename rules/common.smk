import shlex
import sys

# The workflow and its jobs use the library that lies beside it, whichever environment they run in.
LIBRARY = str(Path(workflow.current_basedir.join("../src").get_path_or_uri(secret_free=True)).resolve())
sys.path.insert(0, LIBRARY)
shell.prefix(f"set -euo pipefail; export PYTHONPATH={shlex.quote(LIBRARY)}${{{{PYTHONPATH:+:$PYTHONPATH}}}}; ")

from ortsweep.config import keys
from ortsweep.config.parse import read_yaml
from ortsweep.config.pretrained import pretrained_model, pretrained_of, pretrained_tokenizer
from ortsweep.config.sources import data_files, data_sources, factory_file, shard_files
from ortsweep.config.sweep import plan_sweep
from ortsweep.config.trial import DESCRIPTION
from ortsweep.config.values import is_remote
from ortsweep.errors import UserError

try:
    for given in workflow.overwrite_configfiles:
        read_yaml(Path(given))
    PLAN = plan_sweep(config, pinned=keys.flatten(workflow.config_settings.config))
except UserError as error:
    sys.exit(f"ortsweep: {error}")
for warning in PLAN.warnings:
    logger.warning(f"ortsweep: {warning}")

TRIALS = PLAN.trials
OUTPUT = next(iter(TRIALS.values())).output_dir
LOGS = OUTPUT / "logs"
TRIAL = OUTPUT / "trials/{trial}"
ARTIFACTS = ["training_model.onnx", "eval_model.onnx", "inference_model.onnx", "checkpoint", "program.json"]

# Trials that share shards or artifacts agree on all that those depend on, so any one of them can stand for the rest.
BY_DATA = {trial.data_folder.name: trial for trial in TRIALS.values() if trial.data_folder}
BY_MODEL = {trial.model_file.parent.name: trial for trial in TRIALS.values() if not trial.settings.model_path}
BY_ARTIFACTS = {trial.artifacts_folder.name: trial for trial in TRIALS.values()}
URLS = {
    checksum: source
    for trial in BY_DATA.values()
    for source, checksum in data_sources(trial).values()
    if is_remote(source)
}
FROM_HUB = {each.folder.name: each for trial in TRIALS.values() for each in pretrained_of(trial) if not each.is_local}


wildcard_constraints:
    trial="[^/]+",
    id="[0-9a-f]+",
    checksum="[0-9a-f]+",


def in_every_trial(*names):
    return [trial.folder / name for trial in TRIALS.values() for name in names]


def frozen_config(wildcards):
    """A parameter and no input: the trial's name already changes with all that must make it rerun."""
    return str(TRIALS[wildcards.trial].config_file)


def shared_settings(trials, stage):
    return lambda wildcards: trials[wildcards.id].shared_settings(stage)


def shards_of(trial, folder):
    """Converted shards are stood for by the file that is written after them."""
    if folder is None:
        return []
    return [trial.data_folder / DESCRIPTION] if trial.data_folder else shard_files(folder)


def training_shards(trials):
    return lambda wildcards: shards_of(trials[wildcards.id], trials[wildcards.id].train_folder)


def test_shards(wildcards):
    trial = TRIALS[wildcards.trial]
    return shards_of(trial, trial.test_folder)


def source_files(wildcards):
    return [path for paths in data_files(BY_DATA[wildcards.id]).values() for path in paths]


def tokenizer_files(wildcards):
    tokenizer = pretrained_tokenizer(BY_DATA[wildcards.id])
    return tokenizer.inputs() if tokenizer else []


def factory_source(wildcards):
    trial = BY_MODEL[wildcards.id]
    pretrained = pretrained_model(trial)
    return pretrained.inputs() if pretrained else factory_file(trial.settings.model.factory)


def artifacts_of(wildcards):
    return [TRIALS[wildcards.trial].artifacts_folder / name for name in ARTIFACTS]


def starting_checkpoint(wildcards):
    start = TRIALS[wildcards.trial].settings.checkpoint_to_load_path
    return list(Path(start).glob("index.json")) if start else []


def pruning_policy(wildcards):
    settings = TRIALS[wildcards.trial].settings
    return settings.model_dump_json(include={"retention", "sweep", "checkpoints_dir"})


def runtime_environment(wildcards):
    """`device: auto` takes the CPU's: the environment is chosen before the machine is known."""
    name = "cuda" if TRIALS[wildcards.trial].settings.device == "cuda" else "cpu"
    return str(Path(LIBRARY).with_name("envs") / f"{name}.yaml")


def share_of_cores(wildcards):
    """Trials side by side use the cores better than threads within one do."""
    return max(1, (workflow.resource_settings.cores or 1) // len(TRIALS))


def training_threads(wildcards):
    """A core for each rank, at least. Snakemake lowers that to `--cores`, and the ranks then share them."""
    return max(share_of_cores(wildcards), TRIALS[wildcards.trial].ranks)


def announce_report():
    if (OUTPUT / "report.html").exists():
        logger.info(f"Report: {(OUTPUT / 'report.html').resolve()}")
