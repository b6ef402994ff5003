"""A Hugging Face model is traced once, and what is reused equals what a new export would give."""

import shutil

import numpy as np
import pytest
import transformers

from ortsweep.capture import exporter
from ortsweep.errors import UserError
from ortsweep.store.blueprint import Roles
from support import chats
from support.pretrained import ROWS, config_of, exported, save_model, write_table
from support.project import write_shards

pytestmark = pytest.mark.usefixtures("workdir")


@pytest.fixture
def traces(monkeypatch):
    calls, to_onnx = [], exporter.to_onnx
    monkeypatch.setattr(exporter, "to_onnx", lambda source: calls.append(source) or to_onnx(source))
    return calls


def files_of(trial):
    folder = trial.inputs.model.parent
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("largest_file", [2**31, 10_000], ids=["one file", "external data"])
def test_another_row_context_and_seed_get_what_a_new_export_gives(traces, monkeypatch, largest_file):
    monkeypatch.setattr("ortsweep.ir.model_file.LARGEST_FILE", largest_file)
    chats.save_chat_model()
    chats.write_chats(chats.CHATS[:2])
    exported(chats.chat_config(context=40))
    chats.write_chats()
    other = chats.chat_config(context=56) | {"seed": 5}
    reused = files_of(exported(other))
    assert len(traces) == 1
    shutil.rmtree("results")
    assert files_of(exported(other)) == reused


def test_a_new_head_belongs_to_its_seed_and_its_classes(traces):
    write_table()
    config = config_of(save_model("bert"), "sequence_classification")
    exported(config)
    write_table(rows=[*ROWS, ("a a", "no")])
    exported(config, {"data.context": 10})
    assert len(traces) == 1
    exported(config, {"seed": 1})
    write_table(rows=[(text, label.upper()) for text, label in ROWS])
    trial = exported(config)
    assert len(traces) == 3
    assert "MAYBE" in (trial.inputs.blueprint / "config.json").read_text()


def test_other_data_is_checked_and_has_its_own_untrained_tokens(traces):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        save_model("llama", transformers.AutoModelForCausalLM, tie_word_embeddings=False)
    )
    model.get_input_embeddings().weight.data[4] = 0  # <unk>
    model.save_pretrained("llama")
    config = config_of("llama", "causal_lm") | {"data": None, "train_data_dir": "train"}

    def untrained_with(tokens):
        shutil.rmtree("train", ignore_errors=True)
        write_shards("train", input_ids=np.array([tokens] * 4), labels=np.array([tokens] * 4))
        return Roles.load(exported(config).inputs.blueprint).untrained_tokens

    assert [untrained_with(x) for x in ([5, 6, 7, 8], [5, 4, 7, 8, 9], [5, 6, 7, 8])] == [[], [4], []]
    with pytest.raises(UserError, match="holds the token 17"):
        untrained_with([5, 6, 7, 17])
    with pytest.raises(UserError, match=r"have 13 tokens, but .* takes 12"):
        untrained_with([5] * 13)
    assert len(traces) == 1
