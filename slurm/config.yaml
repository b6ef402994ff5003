# Snakemake's profile for `--profile slurm`. Describe your cluster in site.yaml.
executor: slurm
default-resources:
  site: slurm/site.yaml # from the directory in which Snakemake starts, or else beside this file

jobs: 100
keep-going: true
rerun-incomplete: true
latency-wait: 60
# For a job that fails without progress. One that advances is requeued, however often that takes.
retries: 3
slurm-requeue: true

# The least time between two looks at the queue.
slurm-init-seconds-before-status-checks: 10
