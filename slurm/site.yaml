# Your cluster. docs/clusters.md explains each key.
partition: # blank: SLURM's default
cpu_partition: # for jobs without a GPU; blank: the same
account:
qos:
constraint: # the nodes' features, such as "ib&a100"
reservation:

cpus_per_node: # blank: what SLURM lets jobs have
memory_mb_per_node: # likewise
gpus_per_node: 0
gpu_type: # such as a100
memory_gb_per_gpu: # such as 80; a trial that needs more is skipped

trials_per_job: 25 # short trials of one rank take turns in a job; 1 gives each its own
trials_per_gpu: # blank: short trials share a GPU while that is faster; a number is the most, for long ones too

time_limit: "4:00:00" # of one job; a longer trial continues in the next
seconds_to_save: 120

setup: [] # shell lines that start every job, such as [source /etc/profile, module load cuda]
sbatch_options: "" # such as --mail-type=FAIL
srun_options: "" # such as --mpi=pmix
