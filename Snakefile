from snakemake.utils import min_version

min_version("9.27")

# A file given with --configfile stands alone: Snakemake would merge the demo's sweep into it.
if not workflow.overwrite_configfiles:

    configfile: Path(workflow.basedir, "config", "config.yaml")


include: "rules/common.smk"
include: "rules/data.smk"
include: "rules/artifacts.smk"
include: "rules/train.smk"
include: "rules/evaluate.smk"
include: "rules/prune.smk"
include: "rules/report.smk"


rule all:
    default_target: True
    input:
        OUTPUT / "summary.csv",
        OUTPUT / "best/best.json",
        OUTPUT / "report.html",
        in_every_trial("pruning.json"),


# A trial's jobs read its frozen config and never the user's, which may be edited while they wait.
onstart:
    PLAN.freeze()


onsuccess:
    announce_report()
