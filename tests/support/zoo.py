"""Small, randomly initialized models of the families that people export."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

VOCABULARY, LENGTH = 23, 6


def images(random, samples):
    return {"x": random.standard_normal((samples, 3, 8, 8), np.float32)}


def text(random, samples):
    lengths = random.integers(2, LENGTH + 1, (samples, 1))
    mask = (np.arange(LENGTH) < lengths).astype(np.int64)
    return {"input_ids": random.integers(1, VOCABULARY, (samples, LENGTH)), "attention_mask": mask}


def mlp():
    layers = [nn.Flatten(), nn.Linear(192, 12), nn.ReLU(), nn.Linear(12, 12), nn.SiLU(), nn.Linear(12, 4)]
    return nn.Sequential(*layers), images


def convolution(inputs, outputs, size, activation, **arguments):
    layer = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False, **arguments)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), activation)


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(convolution(3, 6, 5, nn.ReLU()), nn.MaxPool2d(3, 2, 1))
        self.body = nn.Sequential(convolution(6, 8, 3, nn.ReLU(), stride=2), convolution(8, 8, 3, nn.Identity()))
        self.shortcut = convolution(6, 8, 1, nn.Identity(), stride=2)
        self.head = nn.Sequential(nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.body(x) + self.shortcut(x))


class MobileNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.expand = convolution(3, 12, 1, nn.Hardswish())
        self.depthwise = convolution(12, 12, 3, nn.ReLU6(), groups=12, stride=2)
        self.excite = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(12, 12, 1), nn.Hardsigmoid())
        self.head = nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(48, 4))

    def forward(self, x):
        x = self.depthwise(self.expand(x))
        return self.head(x * self.excite(x))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 6, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 6), nn.ELU())
        self.down = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(6, 6, 3, 2, 1), nn.GroupNorm(2, 6), nn.LeakyReLU())
        self.up = nn.ConvTranspose2d(6, 4, 3, 2, 1, output_padding=1)
        self.last = nn.Conv2d(14, 4, 1)

    def forward(self, x):
        skip = self.first(x)
        low = self.up(self.down(skip))
        resized = [functional.interpolate(low, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear")]
        return self.last(torch.cat([skip, *resized], 1)).permute(0, 2, 3, 1)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 10), nn.Linear(24, 4)
        self.layers = kind(10, 12, num_layers=2, bidirectional=True, batch_first=True)

    def forward(self, input_ids, attention_mask):
        return self.head((self.layers(self.embed(input_ids))[0] * attention_mask[..., None]).sum(1))


class Encoder(nn.Module):
    """PyTorch's own transformer layer, which moves the batch to the second axis, and a boolean input."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 12), nn.Linear(12, 4)
        self.layer = nn.TransformerEncoderLayer(12, 2, 20, dropout=0.0)

    def forward(self, input_ids, padding):
        return self.head(self.layer(self.embed(input_ids).transpose(0, 1), src_key_padding_mask=padding)[0])


def encoder():
    def inputs(random, samples):
        batch = text(random, samples)
        return {"input_ids": batch["input_ids"], "padding": batch["attention_mask"] == 0}

    return Encoder(), inputs


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        more = {"decoder_input_ids": input_ids} if self.model.config.is_encoder_decoder else {}
        return self.model(input_ids=input_ids, attention_mask=attention_mask, **more).logits


class ImageLogits(Logits):
    def forward(self, x):
        return self.model(x).logits


def transformer(name, **settings):
    import transformers

    kind = getattr(transformers, name)
    return kind(kind.config_class(use_cache=False, **settings))


SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 24}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}


def vit():
    model = transformer("ViTForImageClassification", image_size=8, patch_size=4, num_labels=4, **SIZES)
    return ImageLogits(model), images


def bert():
    settings = SIZES | NO_DROPOUT | TOKENS | {"max_position_embeddings": 8, "num_labels": 4}
    return Logits(transformer("BertForSequenceClassification", **settings)), text


def gpt2():
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    settings = TOKENS | no_dropout | {"n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    return Logits(transformer("GPT2LMHeadModel", **settings)), text


def llama():
    return Logits(transformer("LlamaForCausalLM", num_key_value_heads=2, **SIZES, **TOKENS)), text


def t5():
    settings = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    return Logits(
        transformer("T5ForConditionalGeneration", vocab_size=VOCABULARY, attn_implementation="eager", **settings)
    ), text


MODELS = {
    "mlp": mlp,
    "resnet": lambda: (ResNet(), images),
    "mobilenet": lambda: (MobileNet(), images),
    "unet": lambda: (UNet(), images),
    "lstm": lambda: (Recurrent(nn.LSTM), text),
    "gru": lambda: (Recurrent(nn.GRU), text),
    "encoder": encoder,
    "vit": vit,
    "bert": bert,
    "gpt2": gpt2,
    "llama": llama,
    "t5": t5,
}


def build(name, samples):
    """The module and its inputs. No two weights have the same value, so a value identifies a weight in any export."""
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    module, make_inputs = MODELS[name]()
    weights = list(module.parameters())
    count = sum(weight.numel() for weight in weights)
    values = torch.tensor((random.permutation(count) + 0.25) / count - 0.5, dtype=torch.float32) * 0.8
    nn.utils.vector_to_parameters(values, weights)
    for weight in weights:
        weight.data = weight.data.clone()
    return module, make_inputs(random, samples)
