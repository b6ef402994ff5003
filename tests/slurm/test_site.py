"""Settings as real sites have them, checked against the SLURM plugin's own validation."""

import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from snakemake_executor_plugin_slurm.utils import set_gres_string
from snakemake_executor_plugin_slurm.validation import validate_slurm_extra

from ortsweep.errors import UserError
from ortsweep.jobs.attempts import next_attempt
from ortsweep.slurm import geometry
from ortsweep.slurm.setup import find_site, setup_lines
from ortsweep.slurm.sharing import shared_jobs
from ortsweep.slurm.site import Site, read_site
from support import project
from support.footprints import program_of, write_program
from support.workflow import ROOT

KNOWN = "cpus_per_node: 4\nmemory_mb_per_node: 9000\ngpus_per_node: 2\n"
NODES = """\
NodeName=b1 CPUEfctv=60 CPUTot=64 RealMemory=9000 CoreSpecCount=2 CPUSpecList=0-3 MemSpecLimit=4500 ThreadsPerCore=2
NodeName=b2 CPUTot=64 CPULoad=0.5 OS=Linux 6.1 RealMemory=5000 CoreSpecCount=4 ThreadsPerCore=2 CfgTRES=cpu=64,mem=5000M
"""


def site_with(text):
    Path("site.yaml").write_text(KNOWN + text)
    return read_site(Path("site.yaml"))


@pytest.mark.parametrize(
    "text",
    [
        "qos: long\nconstraint: ib&a100\nreservation: ours\nsbatch_options: --nice",
        "sbatch_options: --qos=long --constraint 'ib&a100' --nice --reservation=ours",
        "qos: long\nsbatch_options: -q long -C 'ib&a100' --reservation ours --nice",
    ],
)
@pytest.mark.parametrize(("gpu_type", "expected"), [("a100", "--gres=gpu:a100:1"), ("a100-80gb", "node=a100-80gb:1")])
def test_the_plugin_accepts_what_the_site_asks_for(workdir, text, gpu_type, expected):
    project.write_data()
    found = geometry.for_evaluation(site_with(f"gpu_type: {gpu_type}\n{text}"), project.trial_of(), 1)
    assert (found["qos"], found["constraint"]) == ("long", "ib&a100")
    assert {"--reservation=ours", "--nice"} <= set(found["slurm_extra"].split())
    job = SimpleNamespace(resources=SimpleNamespace(**found, get=found.get))
    validate_slurm_extra(job)
    assert expected in set_gres_string(job) + found["slurm_extra"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("qos: a\nsbatch_options: --qos=b", "disagrees"),
        ("sbatch_options: --time=30", "cannot have --time. Set `time_limit`"),
        ("sbatch_options: --mem 4G", "--set-resources"),
        ("sbatch_options: --qos", "is not valid"),
        ('sbatch_options: "--x=\'"', "is not valid"),
        ("trials_per_gpu: 30", "above `trials_per_job`"),
    ],
)
def test_options_that_would_fail_in_the_queue_are_refused_at_once(workdir, text, expected):
    with pytest.raises(UserError, match=expected):
        site_with(text)


def test_a_node_has_only_what_is_not_reserved(monkeypatch):
    def ask(*command):
        return "a|a1\nb*|b[1-2]\n" if command[0] == "sinfo" else {"b[1-2]": NODES}[command[-1]]

    monkeypatch.setattr("ortsweep.slurm.commands.ask", ask)
    assert read_site(ROOT / "slurm/site.yaml") == Site(cpus_per_node=56, memory_mb_per_node=4500)


@pytest.mark.parametrize(("uses_conda", "first"), [(True, "/env/bin"), (False, "/module")])
def test_setup_hides_neither_the_environments_python_nor_slurm(uses_conda, first):
    setup = ["PATH=/usr/bin  # as /etc/profile does", "unset SLURM_CONF", "PATH=/module:$PATH; echo loaded"]
    script = "\n".join([*setup_lines(setup, uses_conda), "printenv PATH SLURM_CONF"])
    environment = {"PATH": f"/env/bin:/slurm:{os.defpath}", "CONDA_PREFIX": "/env", "SLURM_CONF": "/ours"}
    path, conf = subprocess.check_output(["bash", "-c", script], env=environment, text=True).splitlines()
    assert (path.split(":")[0], "/slurm" in path.split(":"), conf) == (first, True, "/ours")


def test_the_site_is_found_beside_the_profile(workdir, monkeypatch):
    name = "slurm/site.yaml"
    assert find_site(name, workdir, ["--profile", str(ROOT / "slurm")]) == ROOT / name
    monkeypatch.setenv("SNAKEMAKE_PROFILE", str(ROOT / "slurm/config.yaml"))
    assert find_site(name, workdir, []) == ROOT / name
    Path("slurm").mkdir()
    Path(name).touch()
    assert find_site(name, workdir, [f"--profile={ROOT}/slurm"]) == workdir / name


def test_seeds_and_ranks_of_one_model_are_one_family(workdir):
    project.write_data()
    families = [
        project.trial_of(each).identity.family
        for each in ({"lora": {"rank": 2}}, {"lora": {"rank": 4, "alpha": 3}, "seed": 1, "batch_size": 2}, {})
    ]
    assert families[0] == families[1] != families[2]


def test_only_short_trials_share_a_job_unless_a_gpu_is_to_be_shared(workdir):
    project.write_data()

    def sizes(site, updates, weights=1000):
        trials = [project.trial_of({"num_updates": updates + more}) for more in range(7)]
        write_program(trials[0], program_of(weights))
        return [(len(job.trials), job.at_once) for job in shared_jobs(site, trials, None)]

    assert sizes(site_with("trials_per_job: 4"), 10) == [(4, 4), (3, 3)]
    assert sizes(site_with("trials_per_job: 3\ntrials_per_gpu: 1"), 10) == [(3, 1), (3, 1)]
    assert sizes(site_with(""), 10**6) == []
    assert sizes(site_with("trials_per_gpu: 4"), 10**6) == [(4, 4), (3, 3)]
    assert sizes(site_with("trials_per_gpu: 4\nmemory_gb_per_gpu: 20"), 10**6, weights=10**9) == 3 * [(2, 2)]
    with pytest.raises(UserError), next_attempt(project.trial_of({"num_updates": 10}).paths):
        raise UserError("It failed.")
    assert sizes(site_with(""), 10) == [(6, 4)]
