"""The conversion rule: checks a trial's data files and turns them into shards."""

from functools import partial

from ortsweep.config.tasks import TASKS
from ortsweep.config.values import is_remote
from ortsweep.data import convert as conversion
from ortsweep.data.context import within_model
from ortsweep.data.download import verify
from ortsweep.errors import UserError
from ortsweep.objectives import objective_named
from ortsweep.stages import stage
from ortsweep.store import products
from ortsweep.store.pretrained import pretrained_limits, pretrained_model, pretrained_tokenizer
from ortsweep.store.sources import data_files, data_sources
from ortsweep.store.template_days import convert_on_one_day
from ortsweep.sweep.trial import Trial
from ortsweep.tasks import task_named


def convert(trial: Trial, threads: int = 1) -> None:
    """Verifies the data files' checksums, and writes the shards and their description into the trial's data folder."""
    data, folder = trial.settings.data, trial.inputs.data.converted
    assert data and folder, "ready shards are not converted"
    paths, sources = data_files(trial.settings), data_sources(trial.settings)
    for key, (location, checksum) in sources.items():
        if checksum:
            verify(location, checksum, *paths[key])
    tokenizer, model = pretrained_tokenizer(trial.settings), pretrained_model(trial.settings)
    read = task_named(task).read if (task := trial.settings.model.task) else conversion.read_by_format
    read = objective_named(trial.settings.loss).read if trial.settings.loss_rules.reads_data else read
    try:
        with stage(f"Converting {data.train}"), products.shards(trial).making():
            # Listed again, after they were hashed: a file that comes in between must not count as converted.
            paths = data_files(trial.settings)
            if limits := pretrained_limits(trial.settings):
                most = TASKS[task].usual_context if task else None
                data = within_model(data, limits, trial.settings.model.length_args, most)
            convert_on_one_day(
                folder, partial(conversion.convert, data, paths, folder, tokenizer, threads, model, read)
            )
    except UserError as error:
        # The user knows a download by its URL, not by the name of the local copy.
        message = str(error)
        for key, (location, _) in sources.items():
            message = message.replace(str(paths[key][0]), location) if is_remote(location) else message
        raise UserError(message) from None
