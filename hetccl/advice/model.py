"""The size and arithmetic of a transformer, from its configuration or its parameter count."""

import re
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from hetccl.engine.errors import UsageError
from hetccl.topology.layer_split import MAX_LAYERS
from hetccl.topology.readers.source import Source

_COUNT = re.compile(r"(\d+(?:\.\d+)?(?:e\d{1,2})?) *([kmbt]?)", re.IGNORECASE)
_SCALES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}
_COUNTS = (1e4, 1e14)
_WIDTH_OVER_DEPTH = 128
"""The hidden size over the number of layers, as in Llama 7B and GPT-3 175B."""
_GATED_ACTIVATIONS = ("silu", "swish", "gelu_pytorch_tanh")
_OTHER_NAMES = {
    "n_layer": "num_hidden_layers",
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "num_local_experts": "num_experts",
    "n_routed_experts": "num_experts",
    "hidden_activation": "hidden_act",
}

_Size = Annotated[int, msgspec.Meta(ge=1, le=10**8)]


class Model(NamedTuple):
    """A stack of equal layers, between an embedding and an output layer."""

    layers: int
    hidden: int
    vocabulary: int
    is_tied: bool
    """Whether the output layer's weights are the embedding's."""
    layer_parameters: int
    active_parameters: int
    """Those of a layer that one token uses. With experts, that is not all."""

    @property
    def embedding_parameters(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def parameters(self) -> int:
        embeddings = 1 if self.is_tied else 2
        return self.layers * self.layer_parameters + embeddings * self.embedding_parameters

    def layer_flops(self, length: int) -> list[int]:
        """For one token, forward and backward. The output layer counts with the last."""
        causal_attention = 6 * length * self.hidden
        flops = [6 * self.active_parameters + causal_attention] * self.layers
        flops[-1] += 6 * self.embedding_parameters
        return flops


class _Config(msgspec.Struct):
    """The fields of a Hugging Face configuration that give a model's size."""

    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=MAX_LAYERS)]
    hidden_size: _Size
    vocab_size: _Size
    num_attention_heads: _Size
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    intermediate_size: _Size | None = None
    moe_intermediate_size: _Size | None = None
    num_experts: Annotated[int, msgspec.Meta(ge=0, le=10**6)] = 0
    num_experts_per_tok: _Size = 1
    hidden_act: str = ""
    tie_word_embeddings: bool = True


def read_model(text: str) -> Model:
    """`text` is a count such as 7B, a `config.json`, or the folder that holds one."""
    if count := _COUNT.fullmatch(text.strip().replace(",", "").replace("_", "")):
        return _of_count(float(count[1]) * _SCALES[count[2].lower()])
    path = Path(text, "config.json") if Path(text).is_dir() else Path(text)
    if not path.exists():
        raise UsageError(
            f"there is no file {path}; give a parameter count such as 7B, or download the model's "
            "config.json and give its path"
        )
    try:
        fields = msgspec.json.decode(Source(path, "give only its config.json").text, type=dict)
        if isinstance(language_model := fields.get("text_config"), dict):
            fields |= language_model
        given = {_OTHER_NAMES.get(k, k): value for k, value in fields.items() if value is not None}
        return _of_config(msgspec.convert(given, _Config))
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(
            f"{path} is not a transformer's configuration ({error}); give a parameter count instead"
        ) from None


def _of_count(parameters: float) -> Model:
    """Assumes a usual shape: 12 x hidden^2 parameters in each layer, and none outside them."""
    if not _COUNTS[0] <= parameters <= _COUNTS[1]:
        raise UsageError(f"the model has {parameters:g} parameters; give from 10K to 100T, like 7B")
    layers = max(1, round((parameters / 12 / _WIDTH_OVER_DEPTH**2) ** (1 / 3)))
    each = round(parameters / layers)
    return Model(layers, round((each / 12) ** 0.5), 0, False, each, each)


def _of_config(config: _Config) -> Model:
    hidden, heads = config.hidden_size, config.num_attention_heads
    head_size = config.head_dim or hidden // heads
    attention = 2 * hidden * head_size * (heads + (config.num_key_value_heads or heads))
    inner = config.moe_intermediate_size or config.intermediate_size or 4 * hidden
    expert = (3 if config.hidden_act in _GATED_ACTIVATIONS else 2) * hidden * inner
    experts = max(1, config.num_experts)
    return Model(
        layers=config.num_hidden_layers,
        hidden=hidden,
        vocabulary=config.vocab_size,
        is_tied=config.tie_word_embeddings,
        layer_parameters=attention + experts * expert,
        active_parameters=attention + min(experts, config.num_experts_per_tok) * expert,
    )
