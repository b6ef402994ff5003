"""Running under SLURM. The Snakefile imports this, so only `rank` and `preflight` may need anything heavy."""
