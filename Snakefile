from snakemake.utils import min_version

min_version("9.27")

# A file given with --configfile stands alone: Snakemake would merge the demo's sweep into it.
if not workflow.overwrite_configfiles and not workflow.configfiles:

    configfile: Path(workflow.current_basedir.get_path_or_uri(secret_free=True), "config", "config.yaml")


include: "rules/common.smk"
include: "rules/reuse.smk"
include: "rules/resources.smk"
include: "rules/slurm.smk"
include: "rules/workers.smk"
include: "rules/run.smk"
include: "rules/data.smk"
include: "rules/artifacts.smk"
include: "rules/train.smk"
include: "rules/sharing.smk"
include: "rules/search.smk"
include: "rules/steering.smk"
include: "rules/extensions.smk"
include: "rules/evaluate.smk"
include: "rules/prune.smk"
include: "rules/answers.smk"
include: "rules/report.smk"


rule all:
    default_target: True
    input:
        steered,
        OUTPUT / "summary.csv",
        OUTPUT / "best/best.json",
        OUTPUT / "report.html",
        SUMMARIZED,
        decisions,
        every_trial_pruned,
        sweep_pruned,


onstart:
    start()


onsuccess:
    finish()


onerror:
    report_failures()
