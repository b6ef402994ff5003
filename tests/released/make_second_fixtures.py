"""Makes second_project.tar.xz with the second release:

    python tests/released/make_second_fixtures.py CHECKOUT_OF_86fad76

As with make_fixtures.py, a test that fails on it is mended in the code, and never by making it anew with later code.
"""

import argparse
import contextlib
import functools
import http.server
import json
import shutil
import socket
import sys
import tempfile
import threading
from pathlib import Path

import yaml
from make_fixtures import COMMON, pack, write_sources

METRIC = "def confidence(outputs, labels):\n    return outputs.max(1).mean()\n"
# The release's own training, whose ranks get SIGINT before update 6.
PAUSING = """import os, signal, sys
from ortsweep.jobs import train
from ortsweep.sweep.trial import Trial
from ortsweep.training.learner import Learner

def compute_gradients(learner, update, compute=Learner.compute_gradients):
    if update == 6:
        os.kill(os.getpid(), signal.SIGINT)
    return compute(learner, update)

def be_rank(*arguments, released=train.be_rank):
    Learner.compute_gradients = compute_gradients
    released(*arguments)

def main():
    train.be_rank = be_rank
    train.train(Trial.load(sys.argv[1]))
"""
RATE = "lr_params.initial_lr"
CHATS = [[("user", f"Say {word}."), ("assistant", word)] for word in ("yes", "Hi", "Paris", "all", "Ten", "that")]
ON_ONNX = COMMON | {"model_path": "model.onnx"}
CONFIGS = {
    "chat": {
        "model": {"huggingface": "chatty", "task": "causal_lm"},
        "data": {"train": "chats.jsonl", "test": "chats.jsonl", "context": 32},
        "lora": {"rank": 2},
        "batch_size": 2,
        "num_updates": 6,
        "training_optimizer_name": "Adam",
        "sweep": {"grid": {RATE: [0.001, 0.03]}},
    },
    "tpe": COMMON
    | {
        "model": {"factory": "model.py:make"},
        "metrics": {"confidence": "metric.py:confidence"},
        "sweep": {"sample": {"method": "tpe", "count": 6, "round_size": 2, "space": {RATE: {"uniform": [0.001, 0.1]}}}},
    },
    "paused": ON_ONNX
    | {
        "sharding": {"communication_backend": "gloo"},
        "sweep": {"trials": [{}, {"data_parallel_size": 2, "deepspeed_zero.stage": 3}]},
    },
    "remote": ON_ONNX,
}


def write_chat_sources():
    from support import chats

    chats.save_chat_model(hidden_size=8, intermediate_size=8)
    chats.write_chats([[{"role": role, "content": text} for role, text in chat] for chat in CHATS])
    chats.write_chats([chats.turns("Say yes."), chats.turns("Hello")], "prompts.jsonl")


@contextlib.contextmanager
def serving(folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def make_project(folder, aside):
    """`expected/` gets what the release made of the project later on."""
    from project import EXTENSION, python, snakemake

    from ortsweep.files import sha256_of

    cli = functools.partial(python, folder, "-m", "ortsweep.cli")
    write_sources(folder)
    for of_first_release in folder.glob("*.yaml"):
        of_first_release.unlink()
    (folder / "metric.py").write_text(METRIC)
    with contextlib.chdir(folder):
        write_chat_sources()
    with serving(folder) as address:
        remote = {"train": f"{address}/samples.csv?token=hunter2", "sha256": sha256_of(folder / "samples.csv")}
        for name, config in CONFIGS.items():
            own = {"output_dir": name} | ({"data": config["data"] | remote} if name == "remote" else {})
            (folder / f"{name}.yaml").write_text(yaml.safe_dump(config | own, sort_keys=False))
            snakemake(folder, f"{name}.yaml", *["--until", "guard"] * (name == "paused"))

    (loser,) = folder.glob("chat/trials/adam-lr0.001-*")
    cli("export", loser)
    cli("extend", Path("tpe/trials", json.loads((folder / "tpe/best/best.json").read_text())["trial"]), *EXTENSION)
    (folder / "pausing.py").write_text(PAUSING)
    for config in folder.glob("paused/trials/*/config.yaml"):
        assert "on SIGINT" in python(folder, "-c", "import pausing; pausing.main()", config, status=1)
    (folder / "pausing.py").unlink()

    (expected := folder / "expected").mkdir()
    cli("predict", "chat/best", "prompts.jsonl", "--max-new-tokens", "6", "--output", expected / "chat.csv")
    for name in ("tpe", "remote"):
        cli("predict", f"{name}/best", "new.csv", "--output", expected / f"{name}.csv")
    shutil.copytree(folder, aside)
    snakemake(aside, "paused.yaml")
    for path in [*aside.glob("paused/trials/*/model.onnx"), *aside.glob("paused/trials/*/metrics.csv")]:
        (expected / path.parent.name).mkdir(exist_ok=True)
        shutil.copy(path, expected / path.parent.name)


def scrub(folder):
    """Takes out the names of the machine and its folders. The receipts get the hashes of the altered files."""
    from ortsweep.files import sha256_of

    bulky = [folder / ".snakemake", *folder.glob("*/logs"), *folder.glob("*/receipts/hashes")]
    for path in [*bulky, *folder.rglob("__pycache__")]:
        shutil.rmtree(path)
    for path in [*folder.glob("*/report.html"), *folder.glob("*/trials/*/attempts/*.log")]:
        path.unlink()
    renamed = {}
    for path in folder.rglob("*.json"):
        record = json.loads(before := path.read_text())
        text = before.replace(str(folder), "project").replace(f'"{socket.gethostname()}"', '"host"')
        for key, neutral in {"system": "Linux", "processor": "x86_64"}.items() if "hardware" in record else ():
            text = text.replace(record["hardware"][key], neutral)
        if text != before:
            digest = sha256_of(path)
            path.write_text(text)
            renamed[digest] = sha256_of(path)
    for path in folder.glob("*/receipts/**/*.json"):
        path.write_text(functools.reduce(lambda text, pair: text.replace(*pair), renamed.items(), path.read_text()))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("release", type=Path, help="a checkout of the release")
    release = parser.parse_args().release.resolve()
    sys.path[:0] = [str(release / "src"), str(release / "tests")]
    from project import SECOND_ARCHIVE

    import ortsweep

    if Path(ortsweep.SNAKEFILE).parent != release:
        sys.exit(f"{release} is no checkout of ortsweep.")
    with tempfile.TemporaryDirectory() as temporary:
        (folder := Path(temporary, "project")).mkdir()
        make_project(folder, Path(temporary, "aside"))
        scrub(folder)
        pack(folder, SECOND_ARCHIVE)


if __name__ == "__main__":
    main()
