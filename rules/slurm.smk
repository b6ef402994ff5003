# The executor is chosen only after this file is read. So ours stands ready in every run.
if workflow.is_main_process:
    from ortsweep.slurm import executor as slurm_executor

    slurm_executor.install(LIBRARY)
