from ortsweep.logs import job

with job(snakemake.log[0]):
    from ortsweep.jobs.answer import answer
    from ortsweep.sweep.plan import Plan

    answer(Plan.load(snakemake.params.plan), snakemake.threads)
