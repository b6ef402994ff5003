"""The site, the resources of a job, and srun. The Snakefile imports this, so it must stay light."""
