#!/usr/bin/env bash
# Builds the wheel, installs it into a new environment outside the checkout, and uses it as the README says.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
python=$(realpath -s "$1")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"$python" -m pip wheel --quiet --no-deps --wheel-dir . "$checkout"
"$python" -m venv --without-pip environment
"$python" -m pip --python environment install --quiet --no-compile --constraint "$checkout/envs/constraints.txt" ./ortsweep-*.whl
PATH=$scratch/environment/bin:$PATH

ortsweep init "my project"
cd "my project"
cat > config.yaml << 'CONFIG'
model: {factory: "ortsweep.models.mlp:mlp"}
data: {train: points.csv, label: side}
global_batch_size: 8
num_updates: 60
training_optimizer_name: Lamb
sweep: {grid: {data_parallel_size: [1, 2]}}
CONFIG
{ echo x,side && seq -f '%g,left' -20 -1 && seq -f '%g,right' 1 20; } > points.csv
snakemake --cores all --quiet all

[ "$(grep -c ',completed,' results/summary.csv)" = 2 ]
[ "$(cat results/trials/*/perf.json | grep -c '"native"')" = 4 ]
printf 'x\n-15\n15\n' > new.csv
[ "$(ortsweep predict results/best new.csv | grep -Eo '^(left|right)' | xargs)" = "left right" ]
sed -i 's/^cpus_per_node:/& 4/; s/^memory_mb_per_node:/& 8000/' slurm/site.yaml
snakemake --profile slurm --dry-run --quiet all
ls ../environment/lib/*/site-packages/ortsweep/optim/csrc/cuda.cu > /dev/null
echo "The installed package works."
