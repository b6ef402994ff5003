from ortsweep.logs import job

with job(snakemake.log[0]):
    from ortsweep.jobs.compile import build_artifacts
    from ortsweep.sweep.trial import Trial

    trial = Trial.from_shared_settings(snakemake.params.settings)
    build_artifacts(trial, for_torch=snakemake.params.for_torch, targets=snakemake.params.targets)
