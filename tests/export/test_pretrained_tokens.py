"""What LoRA needs beyond its adapters: the rows of untrained tokens, and an adapter that the model already has."""

import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ortsweep.errors import UserError
from ortsweep.jobs.guard import guard
from ortsweep.report.delivery import deliver
from ortsweep.store.programs import load_program
from support import chats, project
from support.layouts import assert_same_training, layout
from support.pretrained import trained
from support.project import metrics

pytestmark = [pytest.mark.usefixtures("workdir"), pytest.mark.filterwarnings("ignore")]

END = chats.SPECIAL.index("<|im_end|>")
UNUSED = [END, *range(4, 8)]
LORA = chats.chat_config(context=40) | {"lora": {"rank": 4}, "training_optimizer_name": "Adam"}
QUESTION = chats.turns("Say yes.")


@pytest.fixture(autouse=True)
def conversations(workdir):
    chats.write_chats([chats.turns("Say yes.", "yes"), chats.turns("Hello", "Hi")])


def save_base_model(**settings):
    """Five special tokens have one row, and one of them ends the template's answers."""
    model = AutoModelForCausalLM.from_pretrained(chats.save_chat_model(**settings))
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[UNUSED] = layer.weight.data[END].clone()
    model.save_pretrained("chatty")
    return model


def delivered(trial):
    deliver(trial, trial.paths.weights, trial.folder / "tokenizer", "float32", Path("out"))
    return AutoModelForCausalLM.from_pretrained("out/huggingface")


def answered(text="yes"):
    tokenizer = AutoTokenizer.from_pretrained("out/huggingface")
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    return torch.tensor([tokenizer.encode(prompt + text, add_special_tokens=False)])


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_base_model_learns_to_end_its_answers(is_tied):
    base = save_base_model(tie_word_embeddings=is_tied)
    trial = trained(LORA, {"num_updates": 60, "lr_params.initial_lr": 0.02})
    assert guard(trial).difference is None
    model, tokens = delivered(trial), answered()
    assert model(tokens).logits[0, -1].softmax(-1)[END] > 0.9  # a fifth at most, with frozen rows
    for table in ("model.embed_tokens.weight", "lm_head.weight"):
        assert (model.get_parameter(table) != base.get_parameter(table)).any(1).nonzero().ravel().tolist() == [END]
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained("out/adapter")
    torch.testing.assert_close(adapted(tokens).logits, model(tokens).logits, atol=1e-4, rtol=1e-4)
    assert Path("out/adapter/adapter_model.safetensors").stat().st_size < 4 * base.lm_head.weight.numel()


def test_a_token_that_the_tokenizer_adds_is_learnt():
    tokenizer = AutoTokenizer.from_pretrained(chats.save_chat_model())
    tokenizer.add_tokens(["<this>", "<that>", "<unused>"])
    tokenizer.save_pretrained("chatty")
    chats.write_chats([chats.turns("Say yes.", "<this>"), chats.turns("Hello", "<that>")])
    trial = trained(LORA, {"num_updates": 60, "lr_params.initial_lr": 0.02})
    model, tokens, this = delivered(trial), answered(""), tokenizer.convert_tokens_to_ids("<this>")
    assert load_program(trial.inputs.artifacts).adapters.tokens == [this, this + 1]
    assert model(tokens).logits[0, -1].softmax(-1)[this] > 0.9
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained("out/adapter")
    torch.testing.assert_close(adapted(tokens).logits, model(tokens).logits, atol=1e-4, rtol=1e-4)


def test_trained_tokens_and_tables_that_are_named_get_no_rows():
    def tables(overrides):
        return load_program(trained(LORA, overrides).inputs.artifacts).adapters.tables

    chats.save_chat_model()
    assert tables({"output_dir": "instructed"}) == []
    save_base_model()
    assert tables({"weights_not_to_train": ["lm_head.weight"]}) == ["model.embed_tokens.weight"]


@pytest.mark.slow
def test_the_layout_does_not_change_the_rows():
    save_base_model(tie_word_embeddings=True, num_hidden_layers=2, num_key_value_heads=2, vocab_size=1024)
    config = LORA | {"batch_size": 1, "global_batch_size": 2, "training_optimizer_name": "Lamb"}
    split = layout(dp=2, tp=2, pp=2, zero=3) | {"batch_size": 1, "executor": "torch"}
    assert_same_training(trained(config, split), trained(config))


@pytest.mark.parametrize("lora", [{"rank": 2}, None])
def test_an_adapter_beside_the_weights_is_merged(lora):
    base = AutoModelForCausalLM.from_pretrained(chats.save_chat_model())
    tokens = torch.randint(20, 200, (2, 9), generator=torch.Generator().manual_seed(0))
    without = base(tokens, labels=tokens).loss.item()
    options = peft.LoraConfig(r=4, lora_alpha=32, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(base, options).save_pretrained("chatty")
    expected = AutoModelForCausalLM.from_pretrained("chatty")(tokens, labels=tokens)
    assert expected.loss.item() != pytest.approx(without, abs=1e-3)

    project.write_shards("train", input_ids=np.array(tokens), labels=np.array(tokens))
    config = {key: LORA[key] for key in ("model", "batch_size")} | {"train_data_dir": "train", "num_updates": 1}
    trial = trained(config | {"lora": lora, "lr_params": {"initial_lr": 0}})
    assert metrics(trial, "loss") == pytest.approx([expected.loss.item()], rel=1e-5)
    torch.testing.assert_close(delivered(trial)(tokens).logits, expected.logits, atol=1e-4, rtol=1e-4)
    assert list(Path("out").rglob("adapter*")) == []

    shutil.copytree("chatty", "alone", ignore=shutil.ignore_patterns("model.*", "config.json"))
    with pytest.raises(UserError, match="holds a PEFT adapter, and no whole model"):
        project.trial_of({"model.huggingface": "./alone"}, config)
