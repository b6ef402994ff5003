"""The artifacts rule: compiles a trial's model into the graphs that train and evaluate it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ortsweep.compiler.options import CompileOptions, CompilePaths
from ortsweep.compiler.pipeline import compile_model
from ortsweep.config.losses import is_function
from ortsweep.errors import UserError
from ortsweep.ir.program import Program
from ortsweep.ir.reading import external_files
from ortsweep.memory.capacity import Capacity, expected_targets
from ortsweep.stages import stage
from ortsweep.store import products
from ortsweep.store.blueprint import Roles
from ortsweep.store.description import read_description
from ortsweep.store.sharing import remove_unshared
from ortsweep.sweep.trial import Trial


def build_artifacts(trial: Trial, for_torch: bool = False, targets: Sequence[str] = ()) -> Program:
    """Compiles the trial's model into its artifacts folder, and returns the `Program` saved there.

    `for_torch` says that a trial which shares these artifacts will run on the torch executor. `targets` are the
    graphs that such trials are expected to run, by default those of this trial on this machine.
    """
    settings, description = trial.settings, read_description(trial.inputs.data.converted)
    # The one case that the conversion cannot tell from the default of `causal_lm`: see config/data_defaults.py.
    is_packed_csv = settings.data and settings.data.pack and settings.data.format == "csv"
    if is_packed_csv and not settings.model.task and not description.get("packed"):
        raise UserError(
            "To pack the conversations in a CSV file, name their column in `data.messages` or `data.prompt`."
        )
    narrow_type = "bfloat16" if settings.use_bfloat16 else "float16"
    options = CompileOptions(
        is_exported=not settings.model_path,
        loss=settings.loss,
        loss_args=settings.loss_rules.compiled(settings.loss_args),
        together=description.get("together", 1),
        output=settings.model.output if settings.model_path else None,
        class_axis=settings.class_axis,
        label_smoothing=settings.label_smoothing,
        class_weights=settings.class_weights,
        mixup=settings.data is not None and settings.data.augment.mixup > 0,
        weights_to_train=settings.weights_to_train,
        weights_not_to_train=settings.weights_not_to_train,
        lora=settings.lora,
        quantization=settings.model.quantization,
        seed=settings.seed,
        roles=Roles.load(trial.inputs.blueprint) if settings.lora and settings.model.huggingface else None,
        input_name_map=settings.input_name_map,
        class_names=description.get("classes", []),
        drops_missing=settings.data is not None and settings.data.missing == "drop",
        is_causal_lm=bool((task := settings.model.task_rules) and task.predicts_next_token),
        most_labels=description.get("most_labels"),
        separate_documents=settings.data is not None and settings.data.separate_documents,
        narrow_type=narrow_type if settings.use_mixed_precision else None,
        tensor_parallel_size=settings.horizontal_parallel_size,
        pipeline_parallel_size=settings.pipeline_parallel_size,
        pipeline_partition_cut_list=settings.pipeline_partition_cut_list,
        targets=targets or expected_targets([settings], Capacity.of_this_machine()),
        needs_torch=for_torch or settings.is_bound_to_torch,
        skip_padding=settings.skip_padding,
    )
    paths = CompilePaths(trial.inputs.model, trial.inputs.data.train, trial.inputs.artifacts, Path(settings.output_dir))
    paths = replace(paths, teacher=trial.inputs.teacher) if settings.teacher else paths
    with stage("Compiling the model"), (product := products.artifacts(trial)).making() as also_read:
        also_read |= product.hash_files(external_files(paths.model) if settings.model_path else ())
        if is_function(settings.loss):
            from ortsweep.jobs.loss_function import UsersLoss  # which imports torch

            program = compile_model(options, paths, loss := UsersLoss(trial))
            also_read |= loss.reads()
        else:
            program = compile_model(options, paths)
    remove_unshared(trial.inputs.output_dir)
    return program
