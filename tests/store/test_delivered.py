"""The folders that a model leaves in: users' files there stay, and a run never learns from what it will replace."""

from pathlib import Path

import pytest

from ortsweep.cli import main
from ortsweep.errors import UserError
from ortsweep.jobs.evaluate import evaluate
from ortsweep.jobs.export import export
from ortsweep.report.summary import summarize
from ortsweep.store.reuse import remove_outdated
from support import chats, pretrained, project
from support.editable import contents
from support.sweeps import planned

pytestmark = pytest.mark.usefixtures("workdir")

OWN = {"README.md": b"mine", ".git/refs/heads/main": b"1", "model-q4.safetensors": b"small", "docs/config.json": b"{}"}
CONFIG = chats.chat_config() | {"lora": {"rank": 2}}


def put(files, folder):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


@pytest.mark.slow
def test_users_files_stay_and_a_former_models_go():
    chats.save_chat_model()
    chats.write_chats()
    evaluate(trial := pretrained.trained(CONFIG))
    summarize(plan := planned({}, CONFIG))
    assert main(["export", str(trial.folder)]) == 0
    folders = [x / name for x in (Path("results/best"), trial.folder) for name in ("huggingface", "adapter")]
    folders.append(Path("results/best/tokenizer"))
    delivered = list(map(contents, folders))
    for folder in folders:
        put(OWN, folder)
    assert plan.product("summary").fault() is None

    for folder in folders:
        put({"model-00001-of-00002.safetensors": b"former", "additional_chat_templates/a.jinja": b"former"}, folder)
    assert "altered" in plan.product("summary").fault()
    summarize(plan)
    assert main(["export", str(trial.folder)]) == 0
    assert list(map(contents, folders)) == [each | OWN for each in delivered]

    for key in ("model.huggingface", "data.tokenizer"):
        with pytest.raises(UserError, match="would replace by its own winner"):
            planned({key: "results/best/huggingface"}, CONFIG)
    assert planned({"model.huggingface": "results/best/huggingface", "output_dir": "second"}, CONFIG).trials

    chats.write_chats(chats.CHATS[:3])
    remove_outdated(project.build(pretrained.exported(CONFIG)))
    assert contents(trial.folder / "huggingface") == contents(trial.folder / "adapter") == OWN


def test_no_model_comes_from_the_winner_that_it_would_replace():
    project.write_data()
    put({"model.onnx": b"", "mine.pt": b""}, Path("results/best"))
    Path("link.onnx").symlink_to("results/best/model.onnx")
    for given in ("results/best/model.onnx", "train/../results/best/model.onnx", "link.onnx"):
        with pytest.raises(UserError, match="would replace by its own winner"):
            planned({"model": None, "model_path": given})

    Path("net.py").write_text(
        "import torch\ndef net(file, folder='results/best/'):\n"
        "    open(folder + file).close()\n    return torch.nn.Linear(5, 3)\n"
    )
    factory = {"model": None, "model.factory": "net.py:net"}
    with pytest.raises(UserError, match=r"model\.args\.file.* would replace"):
        planned(factory | {"model.args": {"file": "results/best/model.onnx", "folder": ""}})
    with pytest.raises(UserError, match=r"reads results/best/model\.onnx, which this run would replace"):
        export(project.trial_of(factory | {"model.args": {"file": "model.onnx"}}))
    export(project.trial_of(factory | {"model.args": {"file": "mine.pt"}}))
