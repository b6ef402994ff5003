"""Well-known architectures at a tiny size, each with a padded batch of random data, for `make coverage`.

Those of transformers are built from their config classes, with the default attention and dropout, and are handed to
ortsweep as they are.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

SAMPLES, LENGTH, WORDS, CLASSES, WIDTH = 12, 10, 50, 3, 16


class Architecture(NamedTuple):
    group: str
    build: Callable[[], nn.Module]
    data: Callable[[np.random.Generator], dict]
    settings: dict


ARCHITECTURES = {}


def make(name):
    return ARCHITECTURES[name].build()


def classes(random, *shape):
    return random.integers(0, CLASSES, (SAMPLES, *shape))


def normal(random, *shape):
    return random.standard_normal((SAMPLES, *shape), np.float32)


def padded(random, left=False):
    """With `left`, every other text has its padding there."""
    mask = np.arange(LENGTH) < random.integers(4, LENGTH + 1, (SAMPLES, 1))
    mask = np.where(left & (np.arange(SAMPLES) % 2 == 0)[:, None], mask[:, ::-1], mask).astype(np.int64)
    return {"input_ids": random.integers(3, WORDS, mask.shape) * mask, "attention_mask": mask}


def words_for(random, mask):
    return np.where(mask, random.integers(3, WORDS, mask.shape), -100)


def text(random, left=True):
    return (batch := padded(random, left)) | {"labels": words_for(random, batch["attention_mask"])}


def sentences(random):
    return padded(random) | {"labels": classes(random)}


def targets(random):
    target = padded(random)
    return {"decoder_input_ids": target["input_ids"], "labels": words_for(random, target["attention_mask"])}


def translations(random):
    return padded(random) | targets(random)


def images(size=(24, 24)):
    return lambda random: {"pixel_values": normal(random, 3, *size), "labels": classes(random)}


def masks(size, labelled):
    return lambda random: {"pixel_values": normal(random, 3, size, size), "labels": classes(random, labelled, labelled)}


def waves(random):
    mask = np.arange(200) < random.integers(120, 201, (SAMPLES, 1))
    return {"input_values": normal(random, 200) * mask, "attention_mask": mask.astype(int), "labels": classes(random)}


def features(*shape):
    return lambda random: {"x": normal(random, *shape), "labels": classes(random)}


COMMON = {"vocab_size": WORDS, "hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4}
COMMON |= {"intermediate_size": 24, "max_position_embeddings": 32, "num_key_value_heads": 2, "head_dim": 4}
COMMON |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}


def add(group, head, data, *kinds, call=None, settings=None, **own):
    """Registers transformers' models of these types. Each gets those of the common sizes that its config has."""

    def build(kind):
        import transformers

        config_class = transformers.CONFIG_MAPPING[kind]
        known = {*config_class().to_dict(), *config_class.attribute_map}
        sizes = {config_class.attribute_map.get(key, key): value for key, value in COMMON.items() if key in known}
        config = config_class(**sizes | own, num_labels=CLASSES)
        model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
        return Called(model, call) if call else model

    for kind in kinds:
        ARCHITECTURES[kind] = Architecture(group, lambda kind=kind: build(kind), data, settings or {})


class Called(nn.Module):
    def __init__(self, model, arguments):
        super().__init__()
        self.model, self.arguments = model, arguments

    def forward(self, pixel_values):
        return self.model(pixel_values, **self.arguments)


def decoders(*kinds, **own):
    add("Decoders", "CausalLM", text, *kinds, **own)


decoders("gpt2", "llama", "qwen2", "qwen3", "gemma", "phi", "phi3", "olmo2", "granite", "cohere", "stablelm")
decoders("gpt_neox", rotary_pct=0.5)
decoders("mistral", "gemma2", "gemma3_text", "starcoder2", sliding_window=3)
decoders("opt", ffn_dim=24, word_embed_proj_dim=WIDTH)
decoders("gptj", rotary_dim=2)
decoders("falcon", "bloom", "gpt_bigcode")
decoders("gpt_neo", attention_types=[[["global", "local"], 1]], window_size=3)


def mixtures(*kinds, **own):
    add("Mixtures of experts", "CausalLM", text, *kinds, num_experts_per_tok=2, **own)


mixtures("mixtral", "granitemoe", num_local_experts=4)
mixtures("gpt_oss", num_local_experts=4, sliding_window=3)
mixtures("olmoe", num_experts=4)
mixtures("qwen2_moe", num_experts=4, moe_intermediate_size=8, shared_expert_intermediate_size=8)
mixtures("qwen3_moe", num_experts=4, moe_intermediate_size=8)

add("State-space models", "CausalLM", text, "mamba", "falcon_mamba", state_size=4, intermediate_size=32)
add("State-space models", "CausalLM", text, "mamba2", state_size=4, num_heads=8, n_groups=1, chunk_size=4)
add("State-space models", "CausalLM", text, "lfm2", full_attn_idxs=[1], block_multiple_of=8)


def encoders(*kinds, **own):
    add("Encoders", "SequenceClassification", sentences, *kinds, **own)


encoders("bert", "roberta", "xlm-roberta", "mpnet")
encoders("albert", "electra", "roformer", "convbert", embedding_size=WIDTH)
encoders("distilbert", hidden_dim=24)
encoders("deberta-v2", relative_attention=True, pos_att_type=["p2c", "c2p"], pooler_hidden_size=WIDTH)
encoders("modernbert", local_attention=4, cls_token_id=1, sep_token_id=2)

BART = {"encoder_layers": 1, "decoder_layers": 1, "decoder_attention_heads": 4}
BART |= {"encoder_ffn_dim": 24, "decoder_ffn_dim": 24}
add("Sequence to sequence", "Seq2SeqLM", translations, "t5", "mt5", d_kv=4, d_ff=24, num_decoder_layers=1)
add("Sequence to sequence", "Seq2SeqLM", translations, "bart", "pegasus", "marian", "mbart", **BART)

WAVE = {"conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3], "classifier_proj_size": 8}
WAVE |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
WAVE |= {"layerdrop": 0.0, "apply_spec_augment": False}  # each draws in Python, which is refused
add("Speech", "AudioClassification", waves, "wav2vec2", "hubert", "wavlm", **WAVE)
add(
    *("Speech", "SpeechSeq2Seq", lambda random: {"input_features": normal(random, 8, 20)} | targets(random), "whisper"),
    **BART | {"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 16},
)
add(
    *(
        "Speech",
        "AudioClassification",
        lambda random: {"input_values": normal(random, 24, 16), "labels": classes(random)},
    ),
    "audio-spectrogram-transformer",
    **{"num_mel_bins": 16, "max_length": 24, "patch_size": 8, "frequency_stride": 4, "time_stride": 4},
)


def vision(*kinds, size=(24, 24), **own):
    add("Vision", "ImageClassification", images(size), *kinds, **own)


vision("vit", image_size=16, patch_size=4, call={"interpolate_pos_encoding": True})
vision("dinov2", image_size=16, patch_size=4)
vision("beit", image_size=24, patch_size=4, use_relative_position_bias=True)
vision("swin", "swinv2", size=(28, 36), image_size=32, embed_dim=8, depths=[2, 2], num_heads=[2, 2], window_size=2)
vision("resnet", size=(40, 40), embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
vision("regnet", embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], groups_width=4)
vision("convnext", "convnextv2", hidden_sizes=[8, 16], depths=[1, 1], num_stages=2, drop_path_rate=0.2)
vision("mobilenet_v1", size=(65, 65), depth_multiplier=0.25)
vision("poolformer", hidden_sizes=[8, 16], depths=[1, 1], num_encoder_blocks=2, patch_sizes=[7, 3], strides=[4, 2])

add(
    *("Segmentation", "SemanticSegmentation", masks(32, 8), "segformer"),
    **{"num_encoder_blocks": 2, "depths": [1, 1], "hidden_sizes": [8, 16], "num_attention_heads": [1, 2]},
    **{"sr_ratios": [2, 1], "patch_sizes": [7, 3], "strides": [4, 2], "mlp_ratios": [2, 2], "decoder_hidden_size": 8},
)


def module(group, data, **settings):
    def register(build):
        ARCHITECTURES[build.__name__] = Architecture(group, build, data, settings)
        return build

    return register


def convolution(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


@module("Segmentation", masks(14, 14))
class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle, self.merge = convolution(3, 4), convolution(4, 8), convolution(8, 4)
        self.up, self.drop, self.head = nn.ConvTranspose2d(8, 4, 2, 2), nn.Dropout2d(0.2), nn.Conv2d(4, CLASSES, 1)

    def forward(self, pixel_values):
        skip = self.down(pixel_values)
        deep = self.up(self.middle(functional.max_pool2d(skip, 2)))
        return self.head(self.drop(self.merge(torch.cat([skip, deep], 1))))


@module("Segmentation", masks(14, 14))
class PSPNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = convolution(3, 4), nn.Conv2d(10, CLASSES, 1)
        self.pools = nn.ModuleList(nn.Sequential(nn.AdaptiveAvgPool2d(size), nn.Conv2d(4, 2, 1)) for size in (1, 3, 6))

    def forward(self, pixel_values):
        x = self.body(pixel_values)
        pooled = (functional.interpolate(pool(x), x.shape[2:], mode="bilinear") for pool in self.pools)
        return {"out": self.head(torch.cat([x, *pooled], 1))}


@module("Spatial sampling", features(1, 8, 8))
class SpatialTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.locate, self.head = nn.Linear(64, 6), nn.Linear(64, CLASSES)

    def forward(self, x):
        theta = 0.3 * self.locate(x.flatten(1)).view(-1, 2, 3) + torch.eye(2, 3)
        grid = functional.affine_grid(theta, x.size(), align_corners=False)
        return self.head(functional.grid_sample(x, grid, align_corners=False).flatten(1))


@module("Spatial sampling", features(2, 6, 7))
class FlowWarping(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.flow, self.head = nn.Conv2d(2, 3, 3, padding=1), nn.Conv2d(3, 2, 1), nn.Linear(126, CLASSES)

    def forward(self, x):
        x = self.encode(x)
        rows, columns = torch.meshgrid(torch.linspace(-1, 1, 6), torch.linspace(-1, 1, 7), indexing="ij")
        grid = torch.stack([columns, rows], -1) + self.flow(x).permute(0, 2, 3, 1)
        return self.head(functional.grid_sample(x, grid, padding_mode="border", align_corners=True).flatten(1))


@module("Spatial sampling", features(2, 6, 6))
class OutlookAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.value, self.weigh, self.head = nn.Conv2d(2, 4, 1), nn.Linear(36, 36), nn.Linear(144, CLASSES)

    def forward(self, x):
        windows = functional.unfold(self.value(x), 3, padding=1, stride=2)
        windows = windows * self.weigh(windows.transpose(1, 2)).softmax(-1).transpose(1, 2)
        return self.head(functional.pixel_shuffle(functional.fold(windows, 6, 3, padding=1, stride=2), 2).flatten(1))


def clicks(random):
    fields = {"dense": normal(random, 4), "items": padded(random)["input_ids"], "user": random.integers(0, 9, SAMPLES)}
    return fields | {"labels": random.integers(0, 2, SAMPLES).astype(np.float32)}


@module("Recommenders", clicks, loss="bce_with_logits")
class DLRM(nn.Module):
    def __init__(self):
        super().__init__()
        self.bottom, self.users, self.top = nn.Linear(4, 8), nn.Embedding(9, 8), nn.Linear(11, 1)
        self.items = nn.EmbeddingBag(WORDS, 8, padding_idx=0)

    def forward(self, dense, items, user):
        vectors = torch.stack([x := self.bottom(dense).relu(), self.items(items), self.users(user)], 1)
        rows, columns = torch.triu_indices(3, 3, 1)
        return self.top(torch.cat([x, (vectors @ vectors.mT)[:, rows, columns]], 1))


@module("Recommenders", clicks, loss="bce_with_logits")
class DeepFM(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.users = nn.Embedding(WORDS, 4, padding_idx=0), nn.Embedding(9, 1, sparse=True)
        self.deep = nn.Sequential(nn.LazyLinear(8), nn.BatchNorm1d(8), nn.SELU(), nn.AlphaDropout(0.1), nn.Linear(8, 1))

    def forward(self, dense, items, user):
        x = self.items(items)
        pairs = 0.5 * (x.sum(1) ** 2 - (x**2).sum(1)).mean(1, keepdim=True)
        return torch.sigmoid(0.1 * pairs + self.users(user) + self.deep(torch.cat([x.flatten(1), dense], 1)))


@module("Recommenders", text)
class SASRec(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(WORDS, 8, padding_idx=0)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)

    def forward(self, input_ids):
        future = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
        return self.encoder(self.items(input_ids), future, input_ids == 0) @ self.items.weight.T


@module("Other torch.nn", translations)
class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, 8), nn.Linear(8, WORDS)
        self.body = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)

    def forward(self, input_ids, attention_mask, decoder_input_ids):
        future, padding = self.body.generate_square_subsequent_mask(LENGTH), attention_mask == 0
        masks = {"tgt_mask": future, "src_key_padding_mask": padding, "memory_key_padding_mask": padding}
        return self.head(self.body(self.words(input_ids), self.words(decoder_input_ids), **masks))


@module("Other torch.nn", features(5, 4))
class BiLSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4, 2, batch_first=True, dropout=0.3, bidirectional=True)
        self.gru, self.head = nn.GRU(8, 4, 2, batch_first=True, dropout=0.3), nn.Linear(4, CLASSES)

    def forward(self, x):
        return self.head(self.gru(self.lstm(x)[0])[1][-1])


@module("Other torch.nn", features(3, 8, 8))
def SpectralNormGAN():
    norm = nn.utils.parametrizations.spectral_norm
    return nn.Sequential(norm(nn.Conv2d(3, 4, 3)), nn.LeakyReLU(0.2), nn.Flatten(), norm(nn.Linear(144, CLASSES)))


@module("Other torch.nn", features(6), loss="model")
class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(6, 4), nn.Linear(2, 6)

    def forward(self, x):
        mean, log_deviation = self.encode(x).chunk(2, 1)
        z = torch.distributions.Normal(mean, log_deviation.exp(), validate_args=False).rsample()
        divergence = (mean**2 + (2 * log_deviation).exp()) / 2 - log_deviation
        return functional.mse_loss(self.decode(z), x) + divergence.mean()


@module("Other torch.nn", features(6), loss="model")
class VQVAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(6, 4), nn.Linear(4, 6)
        self.register_buffer("codes", torch.randn(5, 4))

    def forward(self, x):
        z = self.encode(x)
        chosen = functional.one_hot(torch.cdist(z, self.codes).argmin(1), 5).float()
        nearest = chosen @ self.codes
        if self.training:
            self.codes.data.lerp_((chosen.T @ z.detach() + self.codes) / (chosen.sum(0)[:, None] + 1), 0.1)
        return functional.mse_loss(self.decode(z + (nearest - z).detach()), x) + functional.mse_loss(z, nearest)


@module("Other torch.nn", features(5, 4))
class GraphNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.message, self.head = nn.Linear(4, 4), nn.Linear(4, CLASSES)
        self.register_buffer("edges", torch.tensor([[0, 1, 2, 3, 4, 0], [1, 2, 1, 1, 0, 4]]))

    def forward(self, x):
        sources, destinations = self.edges
        return self.head(x.index_add(1, destinations, self.message(x[:, sources]).relu()).amax(1))
