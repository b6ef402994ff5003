"""`ortsweep init`: a project folder that uses the installed workflow."""

import shutil
from pathlib import Path

from ortsweep import SNAKEFILE
from ortsweep.errors import UserError, list_some
from ortsweep.logs import terminal

_SNAKEFILE = """import ortsweep

# A file given with --configfile stands alone.
if not workflow.overwrite_configfiles:

    configfile: "config.yaml"


include: ortsweep.SNAKEFILE


workflow.default_target = "all"
"""
_COPIES = {
    "config.yaml": "config/config.yaml",
    "slurm/config.yaml": "slurm/config.yaml",
    "slurm/site.yaml": "slurm/site.yaml",
}


def init(folder: Path) -> None:
    """Writes a Snakefile, a config and a SLURM profile into the folder. It overwrites nothing."""
    if taken := [name for name in ("Snakefile", *_COPIES) if (folder / name).exists()]:
        raise UserError(f"{folder} has {list_some(taken)} already. Name another folder, or move those away.")
    try:
        (folder / "slurm").mkdir(parents=True, exist_ok=True)
        for name, source in _COPIES.items():
            shutil.copyfile(Path(SNAKEFILE).parent / source, folder / name)
        (folder / "Snakefile").write_text(_SNAKEFILE)
    except OSError as error:
        raise UserError(f"{error.filename} cannot be written: {error.strerror}. Name another folder.") from None
    terminal.info("%s is ready, with the demo as its config.yaml. There, run: snakemake --cores all", folder)
    terminal.info("On a cluster, fill in slurm/site.yaml and run: snakemake --profile slurm")
