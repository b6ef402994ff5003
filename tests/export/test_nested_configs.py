"""Models whose settings lie in a part of their config, such as `text_config`."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from ortsweep.capture.source import build_source
from ortsweep.data.model_config import most_tokens
from ortsweep.data.shards.reader import Shards
from ortsweep.errors import UserError
from ortsweep.jobs.convert import convert
from ortsweep.jobs.options import export_options
from support.pretrained import CONFIGS, config_of, exported, save_tokenizer, write_table
from support.project import trial_of


@pytest.fixture
def gemma(workdir):
    write_table()
    text = CONFIGS["llama"] | {"head_dim": 8, "pad_token_id": 1}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"image_size": 8, "patch_size": 4}
    transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4).save_pretrained("gemma")
    return save_tokenizer(Path("gemma"))


def test_samples_beyond_the_text_models_positions_are_refused(gemma):
    with pytest.raises(UserError, match=r"have 13 tokens, but .* takes 12"):
        exported(config_of(gemma, "causal_lm"), {"data.context": 13})


def test_a_misspelt_setting_of_the_text_model_is_refused(gemma):
    with pytest.raises(UserError, match=r"Did you mean 'text_config\.hidden_size'"):
        exported(config_of(gemma, "causal_lm", text_config={"hiden_size": 8}))


def test_a_classifier_finds_a_texts_end_by_the_text_models_padding(gemma):
    convert(trial := trial_of(base=config_of(gemma, "sequence_classification")))
    module = build_source(export_options(trial), Shards(trial.inputs.data.train)).module.eval()
    with torch.no_grad():
        padded = module(torch.tensor([[5, 6, 0, 0]]), torch.tensor([[1, 1, 0, 0]]))
        np.testing.assert_allclose(padded, module(torch.tensor([[5, 6]])), atol=1e-5)


def test_each_side_has_its_own_positions():
    sides = [transformers.BertConfig(max_position_embeddings=each) for each in (30, 20)]
    joined = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*sides)
    led = transformers.LEDConfig(max_encoder_position_embeddings=30, max_decoder_position_embeddings=20)
    for config in (joined, led):
        assert (most_tokens(config, "encoder"), most_tokens(config, "decoder")) == (30, 20)
    assert most_tokens(transformers.T5Config(), "encoder") == 0
