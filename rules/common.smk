import contextlib
import dataclasses
import functools
import gc
import hashlib
import os
import shlex
import sys
from collections import ChainMap

from snakemake.exceptions import IncompleteCheckpointException
from snakemake.settings.types import DeploymentMethod

# Snakemake has no documented way to ask for this file's folder, the executor, the config files or whether this is a
# cluster job, nor to force a job. So these rules use `workflow`, and pyproject.toml bounds Snakemake's version.

# The workflow and its jobs use the library that lies beside it, whichever environment they run in.
WORKFLOW = Path(workflow.current_basedir.join("..").get_path_or_uri(secret_free=True)).resolve()
LIBRARY = WORKFLOW / "src"
if not LIBRARY.is_dir():
    # Installed. A link keeps the packages beside it from hiding those of a conda environment.
    LIBRARY = Path(".snakemake/ortsweep", hashlib.sha256(bytes(WORKFLOW)).hexdigest()[:10]).resolve()
    LIBRARY.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (LIBRARY / "ortsweep").symlink_to(WORKFLOW.parent)
sys.path.insert(0, str(LIBRARY))

from ortsweep.slurm import geometry
from ortsweep.slurm import commands
from ortsweep.slurm.site import SITE_VARIABLE, read_site, site_of_this_job
from ortsweep.config.parse import read_yaml
from ortsweep.slurm.setup import find_site, setup_lines
from ortsweep.sweep.plan import PLAN_VARIABLE, TRIES_VARIABLE, Plan
from ortsweep.store.pretrained import pretrained_model, pretrained_of, pretrained_preprocessing, pretrained_teacher
from ortsweep.store.reuse import mend_kept_copies
from ortsweep.store.sources import data_files, data_sources, factory_file, has_images, loss_files, shard_files
from ortsweep.sweep.expand import plan_sweep, safe_to_store
from ortsweep.store.paths import CONFIG, DESCRIPTION
from ortsweep.errors import UserError, message_for
from ortsweep.logs import printable
from ortsweep.config.secrets import hide_secrets, originals_of
from ortsweep.sweep.steering import Wish
from ortsweep.store.reads import fix_surroundings
from ortsweep.files import check_writable
from ortsweep.machine import require_local_ranks
from ortsweep.memory.capacity import Capacity, expected_targets
from ortsweep.memory.prediction import MB
from ortsweep.store.compiled import LAYOUT_CHECKED, PROGRAM
from ortsweep.sweep.halving import has_nothing_left_to_train, products_up_to, promoted_at, promotion_file, rivals_at

USES_CONDA = DeploymentMethod.CONDA in workflow.deployment_settings.deployment_method
IS_MODULE = not workflow.modifier.is_main_snakefile()
SETTLED = set()  # the names of the trials from which TPE has gone on
FOLLOWERS = []  # functions that are told the file of each new plan
PREDICTED_MB = "predicted_mb"  # the resource by which a local run starts no more trials at once than fit


@contextlib.contextmanager
def exiting_on_mistakes():
    try:
        yield
    except Exception as error:
        if message := message_for(error):
            sys.exit(f"ortsweep: {printable(message)}")
        raise


def load_plan():
    """A cluster job parses this file again. It takes what the main process froze, since the YAML may have changed."""
    if workflow.remote_exec and (frozen := os.environ.get(PLAN_VARIABLE)):
        return Plan.load(frozen), site_of_this_job()
    for given in {*workflow.overwrite_configfiles, *workflow.configfiles}:
        read_yaml(Path(given))
    named = (workflow.resource_settings.default_resources or {}).get("site")
    site = read_site(find_site(named.raw, Path(workflow.workdir_init), sys.argv[1:])) if named else None
    fix_surroundings(site.setup if site else [])
    return planned(WISH, site, capacity_of(site)), site


def planned(wish, site, capacity, settled=()):
    check = site and functools.partial(geometry.geometry_of, site)
    return plan_sweep(wish.config, wish.overrides, check, capacity, settled)


def replan():
    """Adds the trials that TPE has just proposed."""
    SETTLED.update(TRIALS)
    with exiting_on_mistakes():
        plan = planned(WISH, SITE, PLAN.capacity, SETTLED)
        if plan.points_to_come >= PLAN.points_to_come:
            raise UserError("A trial's results changed while TPE proposed the next round from them. Run again.")
    adopt(plan)


def know_sharers_of(plan):
    SHARERS.update({(kind, id): name for kind, names in plan.sharing.items() for id, name in names.items()})


def adopt(plan):
    """Makes it the plan of this run from now on."""
    global PLAN, TRIALS
    repeat_killed_jobs(trial for name, trial in plan.trials.items() if name not in KNOWN)
    PLAN, TRIALS = plan, plan.trials
    KNOWN.update(plan.trials)
    know_sharers_of(plan)
    plan_on_unknown_machines.cache_clear()
    artifacts_for_torch.cache_clear()
    freeze_plan()
    for follow in FOLLOWERS:
        follow(PLAN.file)


def capacity_of(site):
    """`--resources predicted_mb=N` takes the place of this machine's memory."""
    given = getattr(workflow.global_resources.get(PREDICTED_MB), "raw", None)
    if given is not None and not (isinstance(given, int) and given > 0):
        raise UserError(f"--resources {PREDICTED_MB}={given} is not valid. Give a whole number of MB above 0.")
    return site.capacity if site else Capacity.of_this_machine(given and given * MB)


@functools.cache
def plan_on_unknown_machines():
    return dataclasses.replace(PLAN, capacity=None)


def plan_to_run():
    """Without a site, nothing says how large a cluster's nodes are. The executor is known only after parsing."""
    return PLAN if SITE or workflow.local_exec or workflow.remote_exec else plan_on_unknown_machines()


def is_whole_sweep():
    return any(job.rule.name == "summary" for job in workflow.dag.jobs)


def freeze_plan(is_whole_sweep=True):
    with exiting_on_mistakes():
        plan_to_run().freeze(is_whole_sweep)
    for trial in TRIALS.values():
        trial.paths.removal_mark.unlink(missing_ok=True)
    os.environ.update({PLAN_VARIABLE: str(PLAN.file), SITE_VARIABLE: SITE.model_dump_json() if SITE else ""})
    is_search = PLAN.stops or PLAN.studies
    retries = getattr(workflow.execution_settings, "retries", 0)  # unknown while a module is read
    os.environ[TRIES_VARIABLE] = str(max(2, 1 + retries)) if is_search else ""


with exiting_on_mistakes():
    config = safe_to_store(config)  # Snakemake writes it into each job's script
    WISH = Wish(config, hide_secrets(dict(workflow.config_settings.config or {})))
    PLAN, SITE = load_plan()
    TRIALS = PLAN.trials
    if not Path(".snakemake/locks").exists():
        check_writable(Path(".snakemake"), "Snakemake's own folder in the working directory")
for warning in PLAN.warnings:
    logger.warning(f"ortsweep: {printable(warning)}")
if workflow.is_main_process and IS_MODULE:
    freeze_plan()  # a module's onstart never runs

# Snakemake has no other way to run the site's setup, or to set PYTHONPATH, before a job's script starts.
SETUP = [*setup_lines(SITE.setup if SITE and workflow.remote_exec else [], USES_CONDA), "set -euo pipefail"]
SETUP += ["export ORTSWEEP_HAS_GPUS=1"] * bool(SITE and SITE.gpus_per_node and workflow.remote_exec)
SETUP += [f"export PYTHONPATH={shlex.quote(str(LIBRARY))}${{PYTHONPATH:+:$PYTHONPATH}}", ""]
shell.prefix("\n".join(SETUP).replace("{", "{{").replace("}", "}}"))

gc.freeze()  # or the collector walks through all trials' settings again and again while the DAG is built

# By name, and by what they share. They include trials that have been removed, whose jobs may still be ending.
KNOWN, SHARERS = ChainMap({}, TRIALS), {}
know_sharers_of(PLAN)
OUTPUT = PLAN.output_dir
LOGS = OUTPUT / "logs"
TRIAL = OUTPUT / "trials/{trial}"
# Absent while the summary is that of a failed run, which Snakemake would otherwise take for its own.
SUMMARIZED = OUTPUT / "plans/summarized"
# A parameter and no input: the trial's name already changes with all that must make it rerun.
FROZEN_CONFIG = str(TRIAL / CONFIG)
ARTIFACTS = ["training_model.onnx", "eval_model.onnx", "inference_model.onnx", "checkpoint", PROGRAM]


wildcard_constraints:
    trial="[^/]+",
    id="[0-9a-f]+",
    search="[0-9a-f]+",
    checksum="[0-9a-f]+",
    stop="[0-9.e-]+",


def sharer(kind, wildcards):
    """Trials that share shards or artifacts agree on all that those depend on, so any one can stand for the rest."""
    return KNOWN[SHARERS[kind, wildcards.id]]


def only_for_trials(producer, applies):
    """Lets a trial's settings choose among rules with the same output.

    A wildcard constraint could only list names, and would miss the trials that TPE adds later.
    """
    matches = producer.is_producer

    def is_producer(path):
        trial = KNOWN.get(os.path.basename(os.path.dirname(path))) if matches(path) else None
        return bool(trial and applies(trial.settings))

    producer.is_producer = is_producer


def frozen_plan(wildcards):
    return str(PLAN.file)


def frozen_plan_that_reruns_nothing(wildcards, input):
    """Snakemake does not track a parameter whose function takes `input`."""
    return str(PLAN.file)


def shared_settings(kind):
    return lambda wildcards: sharer(kind, wildcards).shared_settings(kind)


def made_by_a_rule(paths):
    """The user's own files are no inputs: the store watches them, and Snakemake could not spell every name."""
    return [path for path in paths if any(rule.is_producer(str(path)) for rule in workflow.rules)]


def shards_of(trial, *folders):
    """Converted shards are stood for by the file that is written after them."""
    if trial.inputs.data.converted:
        return [trial.inputs.data.converted / DESCRIPTION]
    return made_by_a_rule(path for folder in folders if folder for path in shard_files(folder))


def training_shards(kind):
    return lambda wildcards: shards_of(trial := sharer(kind, wildcards), trial.inputs.data.train)


def converted_shards(wildcards):
    return [TRIALS[name].inputs.data.converted / DESCRIPTION for name in PLAN.sharing["data"].values()]


def evaluation_inputs(wildcards):
    """The last of the artifacts to be written stands for all."""
    trial = KNOWN[wildcards.trial]
    return [trial.inputs.artifacts / PROGRAM, *shards_of(trial, trial.inputs.data.validation, trial.inputs.data.test)]


def training_inputs(wildcards):
    trial = KNOWN[wildcards.trial]
    start = trial.settings.checkpoint_to_load_path
    evaluates = trial.settings.is_steered_by_validation or "stop" in wildcards.keys()
    inputs = evaluation_inputs(wildcards) if evaluates else [trial.inputs.artifacts / PROGRAM]
    return inputs + made_by_a_rule(Path(start).glob("index.json") if start else [])


def model_to_compile(wildcards):
    return sharer("artifacts", wildcards).inputs.model


def url_of(wildcards):
    sources = (each for name in PLAN.sharing["data"].values() for each in data_sources(TRIALS[name].settings).values())
    return next(source for source, checksum in sources if checksum == wildcards.checksum)


def urls_with_secrets(wildcards, input):
    """It takes `input`, so that Snakemake neither stores nor tracks it."""
    return originals_of(url_of(wildcards))


def from_hub(field):
    wanted = lambda: (each for trial in TRIALS.values() for each in pretrained_of(trial.settings))
    return lambda wildcards: next(getattr(each, field) for each in wanted() if each.folder.name == wildcards.id)


def key_that_names(wildcards, input):
    """Only messages need it. It takes `input`, so that Snakemake does not track it."""
    return from_hub("key")(wildcards)


def source_files(wildcards):
    return [path for paths in data_files(sharer("data", wildcards).settings).values() for path in paths]


def preprocessing_files(wildcards):
    pretrained = pretrained_preprocessing(sharer("data", wildcards).settings)
    return made_by_a_rule(path for each in pretrained for path in each.inputs())


def factory_source(wildcards):
    trial = sharer("models", wildcards)
    pretrained = pretrained_model(trial.settings)
    return made_by_a_rule(pretrained.inputs() if pretrained else [factory_file(trial.settings.model.factory)])


def loss_source(kind):
    return lambda wildcards: made_by_a_rule(loss_files(sharer(kind, wildcards).settings))


def teacher_files(wildcards):
    teacher = pretrained_teacher(sharer("models", wildcards).settings)
    return made_by_a_rule(teacher.inputs() if teacher else [])


def await_preflight(wildcards):
    """It names no file, since a trial that is done must not rerun when the site or the preflight changes."""
    trial, stop = KNOWN[wildcards.trial], wildcards.get("stop")
    is_done = (trial.paths.stop_record(stop) if stop else trial.folder / "training.json").exists()
    if workflow.is_main_process and not is_done:
        checkpoints.preflight.get()
    return []


def preflight_before_guard(wildcards):
    """The preflight explains a machine that cannot train better than the guard would."""
    if workflow.is_main_process and not sharer("guards", wildcards).inputs.verdict.exists():
        checkpoints.preflight.get()
    return []


def await_layout(trial):
    if trial.settings.is_partitioned:
        checkpoints.layout.get(id=trial.inputs.artifacts.name)


def pending(decision, **wildcards):
    """Names a checkpoint's output until it has run. As an input, that makes Snakemake ask again for the job's inputs."""
    try:
        decision.get(**wildcards)
    except IncompleteCheckpointException as error:
        return [Path(error.targetfile)]
    return []


def pending_layout(trial):
    """Names an input while the trial's model is still to be compiled.

    Unlike `await_layout`, this leaves the jobs of a trial that will probably fit in a dry run.
    """
    if workflow.is_main_process and FAULTS.first_of(products.shared_by(trial)):
        return pending(checkpoints.layout, id=trial.inputs.artifacts.name)
    return []


def every_trial_pruned(wildcards):
    return [*pending_proposals(), *(trial.folder / "pruning.json" for trial in TRIALS.values())]


def sweep_pruned(wildcards):
    return [OUTPUT / "pruning.json"] if next(iter(TRIALS.values())).settings.retention.keep_trials else []
