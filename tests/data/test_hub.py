"""Whatever file transformers reads for a model is fetched and hashed. A copy keeps its revision."""

import io
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import sentencepiece
import transformers
from huggingface_hub.utils import filter_repo_objects

from ortsweep.data.hub import fetch
from ortsweep.data.tokenizer import load_stored_tokenizer, load_tokenizer
from ortsweep.delivery.to_transformers import write_transformers_folder
from ortsweep.errors import UserError
from ortsweep.ir.trained_weights import merged_tensors
from ortsweep.jobs import succession
from ortsweep.jobs.convert import convert
from ortsweep.store import products
from ortsweep.store.hub_copies import HubCopy
from ortsweep.store.pretrained import Pretrained, pretrained_model
from support.chats import save_chat_tokenizer, template_of
from support.embedders import save_embedder
from support.pretrained import config_of, save_model, trained, write_table
from support.project import tokens, trial_of, write_shards

OLD, NEW = "a" * 40, "b" * 40
MODEL, TOKENIZER = (Pretrained(kind, "owner/tiny", Path("results")) for kind in ("model", "tokenizer"))


class Hub:
    """Each commit is a folder in `hub/`, and the last in order is the newest."""

    def __init__(self):
        self.is_down, self.sent = False, set()

    def list_repo_commits(self, *_, **__):
        return [SimpleNamespace(commit_id=each.name) for each in sorted(Path("hub").iterdir(), reverse=True)]

    def snapshot_download(self, _, revision, allow_patterns, ignore_patterns, force_download, tqdm_class):
        if self.is_down:
            raise ConnectionError("no network")
        folder = Path("hub", revision or self.list_repo_commits()[0].commit_id)
        for name in filter_repo_objects(
            content_of(folder), allow_patterns=allow_patterns, ignore_patterns=ignore_patterns
        ):
            (cached := Path("cache", folder.name, name)).parent.mkdir(parents=True, exist_ok=True)
            if force_download or not cached.exists():
                cached.unlink(missing_ok=True)
                shutil.copyfile(folder / name, cached)
            self.sent.add(name)
        return f"cache/{folder.name}"


@pytest.fixture(autouse=True)
def hub(workdir, monkeypatch):
    Path("hub").mkdir()
    hub = Hub()
    for name in ("snapshot_download", "list_repo_commits"):
        monkeypatch.setattr(huggingface_hub, name, getattr(hub, name))
    return hub


def content_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def save_weights_as(name, is_sharded):
    folder = Path(save_model("gpt2"))
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / "model.safetensors").rename(folder / name)
    if is_sharded:
        index = {"metadata": {}, "weight_map": {"wte.weight": name}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    else:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"transformers_weights": name}))
    return folder


WEIGHTS = [
    ("model.safetensors-00001-of-00001.safetensors", True),
    ("a/[1].safetensors", True),
    ("b/c.safetensors", False),
]


@pytest.mark.parametrize(("name", "is_sharded"), WEIGHTS)
def test_weights_are_fetched_by_the_name_that_the_model_gives(hub, name, is_sharded):
    expected = content_of(folder := save_weights_as(name, is_sharded))
    for other in ("pytorch_model.bin", "consolidated.safetensors"):
        (folder / other).touch()
    folder.rename(f"hub/{NEW}")
    fetch(MODEL)
    assert content_of(MODEL.folder) == expected
    assert hub.sent == expected.keys()
    assert not transformers.AutoModel.from_pretrained(MODEL.folder, output_loading_info=True)[1]["missing_keys"]


def test_the_files_of_sentence_transformers_are_fetched():
    save_embedder()
    expected = content_of(Path("embedder").rename(f"hub/{NEW}"))
    for source in (MODEL, TOKENIZER):
        fetch(source)
    assert expected.keys() - content_of(MODEL.folder).keys() == {"2_Normalize/config.json"}
    assert {"sentence_bert_config.json", "config_sentence_transformers.json"} < content_of(TOKENIZER.folder).keys()


@pytest.mark.parametrize("name", ["owner/tiny", f"hub/{NEW}"])
def test_a_model_counts_as_unedited_although_a_release_knew_no_files_of_sentence_transformers(name, monkeypatch):
    save_embedder()
    Path("embedder").rename(f"hub/{NEW}")
    write_table()
    trial, verdicts = trial_of(base=config_of(name, "sequence_classification")), []
    source, product = pretrained_model(trial.settings), products.exported_model(trial)
    if not source.is_local:
        fetch(source)
    shutil.copytree(source.folder, "released", ignore=shutil.ignore_patterns("?_*", "modules.json", "*sentence*"))
    digest = trial.inputs.data.digests.of_path(Path("released"))
    with replace(product, sources=lambda: {f"model {name}": digest, "use of the model": "2"}).making():
        trial.inputs.model.parent.mkdir(parents=True)
        trial.inputs.model.write_text("released")
    monkeypatch.setattr(succession, "_succeed", lambda trial, earlier, is_unedited: verdicts.append(is_unedited))
    with succession.replacing_export(trial):
        trial.inputs.model.unlink()
        trial.inputs.model.write_text("current")
    assert verdicts == [True]


@pytest.mark.parametrize(("name", "is_sharded"), WEIGHTS)
def test_changed_weights_in_a_folder_are_noticed_under_any_name(name, is_sharded):
    write_table()
    weights = save_weights_as(name, is_sharded) / name
    convert(trial := trial_of(base=config_of("gpt2", "causal_lm")))
    assert pretrained_model(trial.settings).kind == "model"
    with (export := products.exported_model(trial)).making():
        pass
    weights.write_bytes(weights.read_bytes()[::-1])
    assert export.fault() == "the folder gpt2 changed"


def test_a_missing_shard_is_named():
    (save_weights_as("part.safetensors", is_sharded=True) / "part.safetensors").unlink()
    with pytest.raises(UserError, match=r"lacks part\.safetensors"):
        Pretrained("model", "gpt2", Path()).inputs()


def test_every_file_that_a_tokenizer_of_transformers_names_counts():
    sources = (path.read_text() for path in Path(transformers.__file__).parent.glob("**/tokenization_*.py"))
    tables = (
        table for each in sources for table in re.findall(r"(?:VOCAB_FILES_NAMES|vocab_files_names) = \{[^}]*", each)
    )
    names = {name for table in tables for name in re.findall(r': "([^"/]+)"', table)}
    assert {"source.spm", "bpe.codes"} < names
    Path("all").mkdir()
    for name in names:
        Path("all", name).touch()
    assert {path.name for path in Pretrained("tokenizer", "all", Path()).inputs()} == names


def save_marian(folder):
    model = io.BytesIO()
    texts = iter(["a b c", "b b", "c a"])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=texts, model_writer=model, model_type="word", vocab_size=6
    )
    for name in ("source.spm", "target.spm"):
        (folder / name).write_bytes(model.getvalue())
    tokens = ["</s>", "<unk>", "<pad>", "▁c", "▁a", "▁b"]
    (folder / "vocab.json").write_text(json.dumps({token: number for number, token in enumerate(tokens)}))
    return "MarianTokenizer", [4, 5, 0]


def save_bertweet(folder):
    (folder / "vocab.txt").write_text("a 1\nb 1\n")
    (folder / "bpe.codes").write_text("a b 1\n")
    return "BertweetTokenizer", [0, 4, 5, 2]


@pytest.mark.parametrize("save", [save_marian, save_bertweet])
def test_a_tokenizer_with_files_of_its_own_is_fetched_and_stored(save):
    (folder := Path("hub", NEW)).mkdir()
    kind, expected = save(folder)
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind}))
    fetch(TOKENIZER)
    config = config_of(None, None) | {"model": {"factory": "ortsweep.models.mlp:mlp"}}
    write_table()
    convert(trial := trial_of({"data.tokenizer": TOKENIZER.name}, config))
    assert load_stored_tokenizer(trial.inputs.data.converted)("a b")["input_ids"] == expected


def test_a_model_that_learnt_from_ready_shards_is_delivered_with_all_its_templates():
    folder = save_weights_as("own.safetensors", is_sharded=False)
    (named := folder / "additional_chat_templates/tool_use.jinja").parent.mkdir()
    named.write_text("with tools")
    write_shards("train", **tokens(8))
    trial = trained(config_of("gpt2", "causal_lm") | {"data": None, "train_data_dir": "train"})
    (best := Path("best")).mkdir()
    tensors = merged_tensors(trial.inputs.artifacts, None, trial.paths.weights)
    write_transformers_folder(pretrained_model(trial.settings), trial.inputs.blueprint, *tensors, "", best)
    assert transformers.AutoTokenizer.from_pretrained(best).chat_template == {"tool_use": "with tools"}
    assert not transformers.AutoModelForCausalLM.from_pretrained(best, output_loading_info=True)[1]["missing_keys"]


def left_by_an_earlier_release(has_log):
    """The copy lacks both templates. Since then the Hub has got a commit with other weights and templates."""
    save_chat_tokenizer(folder := Path(save_model("gpt2")), {"default": template_of("chatml"), "tool_use": "old"})
    shutil.copytree(folder, f"hub/{OLD}")
    shutil.copytree(folder, MODEL.folder, ignore=shutil.ignore_patterns("*chat_template*"))
    changed = ["model.safetensors", "additional_chat_templates/tool_use.jinja"] + ["config.json"] * (not has_log)
    for name in changed:
        (folder / name).write_text("new")
    folder.rename(f"hub/{NEW}")
    if has_log:
        (log := Path("results/logs/pretrained", f"{MODEL.folder.name}.log")).parent.mkdir(parents=True)
        log.write_text(f"INFO The model of owner/tiny is at revision {OLD}.\n")
    return HubCopy(MODEL.folder)


@pytest.mark.parametrize("has_log", [True, False])
def test_an_earlier_copy_is_completed_at_its_revision(hub, has_log):
    copy = left_by_an_earlier_release(has_log)
    assert copy.gap(lambda: False)
    copy.set_aside()
    shutil.rmtree("results/logs", ignore_errors=True)  # as Snakemake does
    fetch(MODEL)
    assert content_of(MODEL.folder) == content_of(Path("hub", OLD))
    assert load_tokenizer(MODEL).chat_template["tool_use"] == "old"
    assert ("model.safetensors" in hub.sent, copy.gap(lambda: True), copy.aside.exists()) == (False, None, False)


def test_without_a_network_an_earlier_copy_stays_and_is_completed_when_it_is_next_read(hub):
    copy, hub.is_down = left_by_an_earlier_release(has_log=True), True
    before = content_of(MODEL.folder)
    fetch(MODEL)
    assert content_of(MODEL.folder) == before
    assert (copy.gap(lambda: False), bool(copy.gap(lambda: True))) == (None, True)
    hub.is_down = False
    fetch(MODEL)
    assert content_of(MODEL.folder) == content_of(Path("hub", OLD))


@pytest.mark.parametrize("spoil", [shutil.rmtree, lambda folder: (folder / "model.safetensors").write_text("")])
def test_a_deleted_or_damaged_copy_comes_back_at_its_revision(spoil):
    left_by_an_earlier_release(has_log=True)
    with products.hub_copy(MODEL.output_dir, MODEL.folder.name).making():
        fetch(MODEL)
    shutil.rmtree("results/logs")
    spoil(MODEL.folder)
    fetch(MODEL)
    assert content_of(MODEL.folder) == content_of(Path("hub", OLD))


def test_damage_to_a_file_that_is_linked_from_the_hubs_cache_is_repaired_in_both(monkeypatch):
    monkeypatch.setattr("ortsweep.data.hub.SHARED_FROM_BYTES", 0)
    Path(save_model("gpt2")).rename(Path("hub", OLD))
    with products.hub_copy(MODEL.output_dir, MODEL.folder.name).making():
        fetch(MODEL)
    ours, cached = MODEL.folder / "model.safetensors", Path("cache", OLD, "model.safetensors")
    assert ours.samefile(cached)
    ours.write_text("")
    fetch(MODEL)
    assert ours.read_bytes() == cached.read_bytes() == Path("hub", OLD, "model.safetensors").read_bytes()
