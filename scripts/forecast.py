from ortsweep.logs import job

with job(snakemake.log[0]):
    from ortsweep.jobs.forecast import choose_layouts
    from ortsweep.slurm.site import site_of_this_job
    from ortsweep.sweep.plan import Plan

    choose_layouts(Plan.load(snakemake.params.plan), snakemake.threads, site_of_this_job())
