"""What a model of transformers adds to its loss is trained on too."""

import numpy as np
import onnx
import pytest
import torch
import transformers

from ortsweep.jobs.evaluate import evaluate
from ortsweep.jobs.guard import guard
from support import layouts
from support.pretrained import CONFIGS, exported, save_tokenizer, trained
from support.project import final_weights, metrics, record, relative_error, write_shards

pytestmark = pytest.mark.usefixtures("workdir")

BALANCED = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
MIXTRAL = BALANCED | {"num_local_experts": 4}
BAMBA = {"z_loss_coefficient": 0.1, "attn_layer_indices": [0], "mamba_n_heads": 2}


def saved(kind, settings):
    """Returns the model, a padded batch as transformers takes it, and a config for one update on that."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS["llama"] | settings)
    (model := transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(kind)
    mask = (np.arange(8) < np.array([[8], [5], [7], [3]])).astype(np.int64)
    tokens = np.random.default_rng(0).integers(3, 17, mask.shape) * mask
    batch = write_shards("train", input_ids=tokens, attention_mask=mask, labels=np.where(mask, tokens, -100))
    base = {"model": {"huggingface": save_tokenizer(kind), "task": "causal_lm"}, "lr_params": {"initial_lr": 0.1}}
    base |= {"train_data_dir": "train", "test_data_dir": "train", "shuffle_data": False, "num_updates": 1}
    base |= {"training_optimizer_name": "SGD"}
    return model, {name: torch.tensor(x) for name, x in batch.items()}, base | {"batch_size": 4}


@pytest.mark.parametrize(
    ("kind", "settings", "overrides"),
    [
        ("mixtral", MIXTRAL, {}),
        ("bamba", BAMBA, {"executor": "torch"}),
        pytest.param("mixtral", MIXTRAL, {"executor": "torch"}, marks=pytest.mark.slow),
        pytest.param("mixtral", MIXTRAL | {"num_hidden_layers": 2}, layouts.layout(pp=2), marks=pytest.mark.slow),
    ],
)
def test_the_loss_and_the_step_are_transformers(kind, settings, overrides):
    model, batch, config = saved(kind, settings)
    trial = trained(config, overrides)
    (loss := model(**batch, use_cache=False).loss).backward()
    assert metrics(trial, "loss") == pytest.approx([loss.item()], rel=1e-5)
    weights = final_weights(trial)
    for name, weight in model.named_parameters():
        assert relative_error(weights[name] - weight.detach().numpy(), -0.1 * weight.grad.numpy()) < 1e-3, name
    assert guard(trial).largest_error < 1e-4


def test_held_out_figures_and_the_delivered_model_are_without_it():
    model, batch, config = saved("mixtral", MIXTRAL)
    evaluate(trial := trained(config, {"lr_params.initial_lr": 0}))
    result = model(**batch)
    expected = (result.loss - 0.5 * result.aux_loss).item()
    assert record(trial, "evaluation.json")["test_loss"] == pytest.approx(expected, rel=1e-5)
    assert len(onnx.load(trial.folder / "model.onnx").graph.output) == 1


def test_a_term_that_is_switched_off_is_not_exported():
    *_, config = saved("mixtral", MIXTRAL | {"router_aux_loss_coef": 0.0})
    assert len(onnx.load(exported(config).inputs.model).graph.output) == 1
