"""What all tasks have in common."""

from pathlib import Path

import pytest
import torch
import transformers

from ortsweep.config.tasks import TASKS
from ortsweep.errors import UserError
from ortsweep.tasks import task_named
from support.pretrained import config_of, exported, save_model, write_table
from support.project import exported_weights, trial_of

pytestmark = pytest.mark.usefixtures("workdir")


@pytest.mark.parametrize("name", TASKS)
def test_a_task_names_what_transformers_has(name):
    task = task_named(name)
    assert getattr(transformers, task.auto_class)._model_mapping is getattr(transformers, task.auto_mapping)


def test_a_config_alone_gives_the_weights_that_transformers_draws(caplog):
    write_table()
    config = config_of(save_model("gpt2"), "causal_lm", n_embd=8)
    asked = exported_weights(exported(config, {"model.fresh_weights": True, "seed": 3}))
    assert "start at random" not in caplog.text
    torch.manual_seed(3)
    expected = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained("gpt2", n_embd=8))
    for name, weight in expected.named_parameters():
        torch.testing.assert_close(torch.tensor(asked[name]), weight, rtol=0, atol=0)

    Path("gpt2/model.safetensors").rename("gpt2/tf_model.h5")
    with pytest.raises(UserError, match="or its weights"):
        trial_of(base=config)
    Path("gpt2/tf_model.h5").unlink()
    found = exported_weights(exported(config, {"seed": 3}))
    assert "has no weights, so all start at random" in caplog.text
    assert all((found[name] == asked[name]).all() for name in asked)
