from ortsweep.logs import job

with job(snakemake.log[0]):
    from ortsweep.jobs.export import export
    from ortsweep.sweep.trial import Trial

    export(Trial.from_shared_settings(snakemake.params.settings))
