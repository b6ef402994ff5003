from ortsweep.logs import job

with job(snakemake.log[0]):
    from ortsweep.jobs.train_together import train_together
    from ortsweep.slurm.sharing import SharedJob
    from ortsweep.slurm.site import site_of_this_job
    from ortsweep.sweep.plan import Plan

    plan = Plan.load(snakemake.params.plan)
    train_together(plan, SharedJob.load(plan.output_dir, snakemake.wildcards.id), site_of_this_job())
