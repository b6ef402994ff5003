# Your cluster. docs/clusters.md explains each key.
partition: # blank: SLURM's default
cpu_partition: # for jobs without a GPU; blank: the same
account:

cpus_per_node: # blank: what sinfo reports
memory_mb_per_node: # likewise
gpus_per_node: 0
gpu_type: # such as a100
memory_gb_per_gpu: # such as 80; a trial that needs more is skipped

time_limit: "4:00:00" # of one job; a longer trial continues in the next
seconds_to_save: 120

setup: [] # shell lines that start every job, such as [source /etc/profile, module load cuda]
sbatch_options: "" # such as --mail-type=FAIL
srun_options: "" # such as --mpi=pmix
