"""The rules that fetch, convert and export, through the real Snakefile."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from ortsweep.jobs.convert import convert
from ortsweep.jobs.export import export
from ortsweep.store.pretrained import pretrained_of
from support.pretrained import config_of, save_model, write_table
from support.project import exported_weights, trial_of
from support.workflow import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("workdir")]


def jobs_run(config, *arguments, **environment):
    Path("my.yaml").write_text(yaml.safe_dump(config))
    command = [Path(sys.executable).with_name("snakemake"), "-s", ROOT / "Snakefile", "-c2"]
    command += ["--configfile", "my.yaml", "--until", "export", *arguments]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return sorted(re.findall(r"^(?:local)?rule (\w+):", done.stdout + done.stderr, re.MULTILINE))


def test_a_hub_model_is_copied_once_and_later_jobs_need_no_cache():
    write_table()
    # The Hub's cache, as an earlier download would have left it.
    repository, commit = Path("cache/models--owner--tiny"), "0" * 40
    (repository / "snapshots").mkdir(parents=True)
    Path(save_model("gpt2")).rename(repository / "snapshots" / commit)
    config = config_of(f"owner/tiny@{commit}", "sequence_classification")
    trial = trial_of(base=config)

    folders = [str(each.folder) for each in pretrained_of(trial.settings)]
    offline = {"HF_HUB_OFFLINE": "1"}
    assert (
        jobs_run(config, "--until", "pretrained", "--", *folders, HF_HUB_CACHE="cache", **offline) == ["pretrained"] * 2
    )
    # As an earlier release left them. They are to be completed, and must outlive a job that cannot do that.
    shutil.rmtree("results/receipts/revisions")
    assert jobs_run(config, HF_HUB_CACHE="empty", **offline) == ["convert", "export", "pretrained", "pretrained"]
    assert exported_weights(trial)["score.weight"].shape == (3, 16)

    shutil.rmtree("results/receipts/revisions")
    Path("Outer.smk").write_text(
        f'module sweep:\n    snakefile: "{ROOT}/Snakefile"\n    config: config\nuse rule * from sweep as sweep_*\n'
    )
    as_module = ["-s", "Outer.smk", "--until", "sweep_pretrained", "--", *folders]
    assert jobs_run(config, *as_module, HF_HUB_CACHE="empty", **offline) == ["sweep_pretrained"] * 2


def test_a_local_folders_files_count_by_their_content():
    write_table()
    config = config_of(save_model("gpt2"), "causal_lm")
    convert(trial := trial_of(base=config))
    export(trial)
    for path in Path("gpt2").iterdir():
        os.utime(path)
    assert jobs_run(config, "--dry-run") == []
    for changed, expected in [("model.safetensors", ["export"]), ("tokenizer.json", ["convert", "export"])]:
        before = (path := Path("gpt2", changed)).stat()
        path.write_bytes(path.read_bytes()[::-1])
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert jobs_run(config, "--dry-run") == expected
