"""Opens a stored model with transformers, and puts a task's head on it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import transformers
from safetensors import safe_open
from tokenizers import AddedToken, processors
from torch import Tensor, nn
from torch.nn.utils import rnn
from transformers.models.auto import modeling_auto

from orchestrator.errors import InputError, RateTooHighError
from orchestrator.evaluation.encoding import SETUP, with_backend
from orchestrator.models.architectures import architectures_by_type
from orchestrator.models.loading import register_models
from orchestrator.models.products import use_faster_products
from orchestrator.steps.step import Result
from orchestrator.store.filesystem import connect, is_local
from orchestrator.store.folder import downloaded
from orchestrator.training import devices

register_models()

START, DELIMITER, EXTRACT = "<|start|>", "<|delimiter|>", "<|extract|>"


_LONGEST_UNSTATED = 1024
_GENERIC = "PreTrainedTokenizerFast"
# Parts of a task's head that transformers keeps inside the base model.
_ON_TOP = re.compile("pooler|qa_outputs")


@contextmanager
def local_folder(result: Result, prefix: str = "") -> Iterator[str]:
    """The checked files of `result` under `prefix`. In a local store they are used where they lie."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if is_local(result.url):
        for file in result.files_under(prefix):
            file.verify()
        yield str(Path(connect(result.url)[1], prefix))
        return
    with downloaded(result.folder(prefix)) as scratch:
        yield scratch


def open_device(gpu_is_assigned: bool = False, as_rank: bool = False) -> torch.device:
    """This process's device, set up as it is for training."""
    device = devices.own_device() if as_rank else devices.likely_device()
    if gpu_is_assigned and device.type == "cpu":
        raise InputError(
            f"a worker was given a GPU, which torch {torch.__version__} cannot use. Install a build of torch that "
            "suits the GPU's driver, or hide the GPUs with CUDA_VISIBLE_DEVICES= to work on CPUs"
        )
    devices.prepare(device)
    return device


def style_of(config: Any) -> str:
    """`seq2seq`, `causal`, `masked`, or `other` for one that predicts no tokens in these ways."""
    if config.is_encoder_decoder:
        return "seq2seq"
    if config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return "causal" if getattr(config, "is_decoder", False) or getattr(config, "causal", False) else "masked"
    is_causal = config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and config.model_type != "xlnet"
    return "causal" if is_causal else "other"


def load_config(folder: str) -> Any:
    try:
        return transformers.AutoConfig.from_pretrained(folder)
    except (OSError, ValueError) as error:
        raise InputError(f"transformers cannot load the model: {str(error).splitlines()[0]}") from None


def load_tokenizer(folder: str, config: Any) -> Any:
    """Also gives `config` a token to pad with, which GPT-2 lacks."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    except (OSError, ValueError, ImportError) as error:
        raise InputError(f"transformers cannot load the model's tokenizer: {error}") from None
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    if getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = tokenizer.pad_token_id
    # A fine-tuned model's tokenizer cuts where its task did, and another task may want more.
    tokenizer.model_max_length = getattr(config, SETUP, {}).get("longest_input", tokenizer.model_max_length)
    return tokenizer


def save_tokenizer(tokenizer: Any, folder: str, **settings: Any) -> None:
    """`settings` become the defaults of the saved tokenizer. `folder` has the model's config.json already."""
    tokenizer.save_pretrained(folder)
    path = Path(folder, "tokenizer_config.json")
    settings = json.loads(path.read_bytes()) | settings
    if type(tokenizer) is transformers.PreTrainedTokenizerFast:
        settings["tokenizer_class"] = _GENERIC  # The name that every release of transformers knows.
        # For a few models, such as Qwen2, transformers heeds that name only beside an `auto_map`.
        again = transformers.AutoTokenizer.from_pretrained(folder)
        if str(again.backend_tokenizer.pre_tokenizer) != str(tokenizer.backend_tokenizer.pre_tokenizer):
            settings["auto_map"] = {"AutoTokenizer": [None, f"transformers.{_GENERIC}"]}
    path.write_text(json.dumps(settings, indent=1))


def load_model(auto_class: Any, folder: str, config: Any, new_head: bool = False) -> Any:
    """In fp32, whatever it was saved in. transformers would make up the weights that are missing."""
    model, found = auto_class.from_pretrained(
        folder, config=config, dtype=torch.float32, output_loading_info=True, ignore_mismatched_sizes=new_head
    )
    inner = {id(weight) for name, weight in model.base_model.named_parameters() if not _ON_TOP.search(name)}
    needed = {name for name, weight in model.named_parameters() if not new_head or id(weight) in inner}
    if missing := needed & set(found["missing_keys"]):
        raise InputError(f"the model cannot serve as a {type(model).__name__}: it has no weights for {min(missing)}")
    return model


def longest_input(model: Any, tokenizer: Any) -> int:
    positions = getattr(model.config, "max_position_embeddings", None) or 0
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if getattr(table, "padding_idx", None) is not None:  # RoBERTa counts positions from after its padding token.
        positions -= table.padding_idx + 1  # type: ignore[union-attr]
    stated = [length for length in (positions, tokenizer.model_max_length) if 0 < length < 10**9]
    return min(stated, default=_LONGEST_UNSTATED)


@torch.no_grad()
def add_tokens(model: Any, tokenizer: Any, spellings: Sequence[str]) -> None:
    new = [spelling for spelling in spellings if spelling not in tokenizer.get_vocab()]
    if not new:
        return
    if model.get_input_embeddings().num_embeddings < tokenizer.vocab_size:
        raise InputError(f"the model has no table of its tokens, so it cannot learn {' or '.join(new)}")
    known = model.get_input_embeddings().weight[: len(tokenizer)]
    drawn = known.mean(0) + known.std(0) * torch.randn(len(new), known.shape[1])
    tokenizer.add_tokens([AddedToken(one, lstrip=True, normalized=False, special=True) for one in new])
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.get_input_embeddings().weight[tokenizer.convert_tokens_to_ids(new)] = drawn


def with_gpt1_tokens(model: Any, tokenizer: Any) -> Any:
    """A tokenizer that frames text as `start A delimiter B extract`, and still does when it is loaded again."""
    add_tokens(model, tokenizer, (START, DELIMITER, EXTRACT))
    backend = tokenizer.backend_tokenizer
    backend.post_processor = processors.TemplateProcessing(
        single=f"{START} $A {EXTRACT}",
        pair=f"{START} $A {DELIMITER} $B {EXTRACT}",
        special_tokens=[(spelling, backend.token_to_id(spelling)) for spelling in (START, DELIMITER, EXTRACT)],
    )
    return with_backend(backend, tokenizer, ["input_ids", "attention_mask"])


def require_finite(scores: Tensor) -> None:
    """NaN would pass for the first label. A score of minus infinity only rules an answer out."""
    if not (scores < torch.inf).all():
        raise RateTooHighError(
            "the model's scores are not finite, so its training has diverged. Lower that training's `learning_rate`"
        )


_UNITS = 128


class FeatureHead(nn.Module):
    def __init__(self, layers: int, width: int, outputs: int, per_token: bool) -> None:
        super().__init__()
        self.per_token = per_token
        self.mix, self.scale = nn.Parameter(torch.zeros(layers)), nn.Parameter(torch.ones(1))
        self.reader = nn.LSTM(width, _UNITS, batch_first=True, bidirectional=True)
        self.dropout, self.output = nn.Dropout(0.1), nn.Linear(2 * _UNITS, outputs)

    def forward(self, layers: Sequence[Tensor], mask: Tensor) -> Tensor:
        # Normalised first: in a pre-norm model the layers' sizes differ a hundredfold.
        normal = (nn.functional.layer_norm(layer.float(), layer.shape[-1:]) for layer in layers)
        mixed = self.scale * sum(share * layer for share, layer in zip(self.mix.softmax(0), normal, strict=True))
        packed = rnn.pack_padded_sequence(self.dropout(mixed), mask.sum(1).cpu(), True, enforce_sorted=False)
        with torch.autocast(mask.device.type, enabled=False):
            states = rnn.pad_packed_sequence(self.reader(packed)[0], batch_first=True, padding_value=-1)[0]
        return self.output(self.dropout(states if self.per_token else states.amax(1)))


Head = Literal["SequenceClassification", "MultipleChoice", "TokenClassification", "QuestionAnswering"]

_PER_TOKEN = ("TokenClassification", "QuestionAnswering")
_ARCHITECTURES = architectures_by_type()
_POINTWISE_FROM = {kind: one.pointwise_from for kind, one in _ARCHITECTURES.items() if not one.causal}
_UNLABELLED = ("MultipleChoice", "QuestionAnswering")
_OWN_HEAD = "task_head."
"""Starts the names of a head's weights where transformers has no class for it, and so passes over them."""


class Network(nn.Module):
    """Maps a batch to scores: `[rows, outputs]`, or `[rows, tokens, outputs]` for a head that scores each token."""

    def __init__(self, model: Any, head: Head, own_head: nn.Module | None = None) -> None:
        super().__init__()
        self.model, self.head, self.own_head = model, head, own_head
        self.frozen = isinstance(own_head, FeatureHead)
        self.model.requires_grad_(not self.frozen)
        use_faster_products(model)
        self.uses_types = False
        self._options = {"use_cache": False} if style_of(model.config) == "causal" else {}

    def train(self, mode: bool = True) -> Network:
        super().train(mode)
        self.model.train(mode and not self.frozen)
        return self

    @property
    def input_names(self) -> list[str]:
        return ["input_ids", *["token_type_ids"] * self.uses_types, "attention_mask"]

    @property
    def reads_last_column(self) -> bool:
        """As XLNet's head does, so the padding must go first."""
        is_last = getattr(self.model.config, "summary_type", None) == "last"
        return is_last and self.head not in _PER_TOKEN and not self.own_head

    def inputs_of(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: batch[name] for name in self.input_names}

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        inputs, mask = self.inputs_of(batch), batch["attention_mask"]
        if self.frozen and self.own_head:
            return self.own_head(self.model(**inputs, **self._options, output_hidden_states=True).hidden_states, mask)
        if self.own_head:
            return self.own_head(self.model(**inputs, **self._options).last_hidden_state)
        if self.reads_last_column:
            order = mask.argsort(dim=1, stable=True)
            inputs = {name: values.gather(1, order) for name, values in inputs.items()}
        if self.head == "MultipleChoice":  # Each option is a row, since questions may differ in how many they have.
            inputs = {name: values[:, None] for name, values in inputs.items()}
        with nullcontext() if self.head in _PER_TOKEN else _ending_on_the_first_token(self.model):
            output = self.model(**inputs, **self._options)
        if self.head == "QuestionAnswering":
            return torch.stack([output.start_logits, output.end_logits], -1)
        return output.logits

    @torch.inference_mode()
    def score(self, batch: Mapping[str, np.ndarray], device: torch.device) -> np.ndarray:
        if self.training:
            self.eval()
        found = self({name: torch.from_numpy(array).to(device) for name, array in batch.items()})
        require_finite(found[torch.from_numpy(batch["attention_mask"] == 1)] if found.ndim == 3 else found)
        return found.cpu().numpy()

    def save(self, folder: str) -> None:
        own = self.own_head.state_dict(prefix=_OWN_HEAD) if self.own_head else {}
        weights = self.model.state_dict() | {name: weight.clone() for name, weight in own.items()}
        self.model.save_pretrained(folder, state_dict=weights)


class _Seq2Seq(Network):
    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        return self.model(**self.inputs_of(batch), labels=batch["targets"].long(), use_cache=False).logits


def seq2seq_network(folder: str, config: Any) -> Network:
    return _Seq2Seq(load_model(transformers.AutoModelForSeq2SeqLM, folder, config), "SequenceClassification")


class _Pooled(Network):
    """Its scores are a vector for each row."""

    reads_last_column = False

    def __init__(self, model: Any, mode: str) -> None:
        super().__init__(model, "SequenceClassification")
        self.mode = mode

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        states = self.model(**self.inputs_of(batch), **self._options).last_hidden_state.float()
        mask = batch["attention_mask"][..., None]
        match self.mode:
            case "cls":
                return states[:, 0].clone()  # A view would keep all the states alive.
            case "lasttoken":
                return states.take_along_dim(mask.sum(1, keepdim=True) - 1, 1)[:, 0]
            case "max":
                return states.masked_fill(mask == 0, -torch.inf).amax(1)
        weights = mask * mask.cumsum(1) if self.mode == "weightedmean" else mask
        return (states * weights).sum(1) / weights.sum(1)


def pooled_network(folder: str, config: Any, mode: str) -> Network:
    return _Pooled(_encoder(folder, config), mode)


def _encoder(folder: str, config: Any) -> Any:
    has_decoder = config.is_encoder_decoder or any(name.endswith("EncoderModel") for name in config.architectures or ())
    auto_class = transformers.AutoModelForTextEncoding if has_decoder else transformers.AutoModel
    return load_model(auto_class, folder, config, new_head=True)


def _ending_on_the_first_token(model: Any) -> AbstractContextManager[Any]:
    """Where the head reads only [CLS], the end of the last layer is spared the other tokens."""
    if not (path := _POINTWISE_FROM.get(model.config.model_type)):
        return nullcontext()
    module = model.base_model.get_submodule(path.format(last=model.config.num_hidden_layers - 1))
    return module.register_forward_pre_hook(lambda _, inputs: tuple(states[:, :1] for states in inputs))


def new_network(folder: str, config: Any, head: Head, outputs: list[str], frozen: bool) -> Network:
    """For fine-tuning. A head that the model has already is kept only if it has these very outputs."""
    if not frozen and (known := _ARCHITECTURES.get(config.model_type)) and (reason := known.only_frozen):
        raise InputError(f"{reason}: set `frozen: true`")
    head = _available(head, config)
    keeps_head = _has_head(config, head) and (head in _UNLABELLED or outputs == outputs_of(config))
    if type(config) not in transformers.AutoModel._model_mapping and (frozen or not _exists(head, config)):
        raise InputError(f"a {config.model_type} serves only the task that it was made for, and not `frozen`")
    config.id2label, config.label2id = dict(enumerate(outputs)), {name: at for at, name in enumerate(outputs)}
    if frozen or not _exists(head, config):
        return _with_own_head(folder, config, head, frozen)
    if _has_head(config, head) or _takes_pretrained_weights(head, config):
        model = load_model(_auto_class(head), folder, config, new_head=True)
    else:
        model = _auto_class(head).from_config(config, dtype=torch.float32)
        model.base_model.load_state_dict(load_model(transformers.AutoModel, folder, config, True).state_dict())
    inner = set(model.base_model.modules())
    for module in model.modules() if not keeps_head and model.base_model is not model else ():
        if isinstance(module, nn.Linear) and module not in inner:
            nn.init.normal_(module.weight, std=0.02)
            if module.bias is not None:
                nn.init.zeros_(module.bias)
    return Network(model, head)


def trained_network(folder: str, config: Any, head: Head) -> Network:
    head = _available(head, config)
    if weights := _own_head_in(folder):
        network = _with_own_head(folder, config, head, frozen="mix" in weights)
        assert network.own_head
        network.own_head.load_state_dict(weights)
        return network
    if not _exists(head, config) or (config.architectures and not _has_head(config, head)):
        found = ", ".join(config.architectures or [config.model_type])
        raise InputError(f"the model is a {found}, which has no head for {head}: give the task a `train` file")
    return Network(load_model(_auto_class(head), folder, config), head)


def outputs_of(config: Any) -> list[str]:
    return [str(config.id2label[index]) for index in sorted(config.id2label)]


def _own_head_in(folder: str) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for path in Path(folder).glob("*.safetensors"):
        with safe_open(path, "pt") as stored:
            names = [name for name in stored.keys() if name.startswith(_OWN_HEAD)]  # noqa: SIM118
            weights |= {name.removeprefix(_OWN_HEAD): stored.get_tensor(name) for name in names}
    return weights


def _with_own_head(folder: str, config: Any, head: Head, frozen: bool) -> Network:
    per_token, width = head in _PER_TOKEN, config.hidden_size
    if not frozen and not per_token:
        raise InputError(f"transformers has no {head} head for {config.model_type}: set `frozen: true`")
    model = _encoder(folder, config)
    if frozen:
        return Network(model, head, FeatureHead(config.num_hidden_layers + 1, width, config.num_labels, per_token))
    return Network(model, head, nn.Sequential(nn.Dropout(0.1), nn.Linear(width, config.num_labels)))


def _available(head: Head, config: Any) -> Head:
    """Decoders have no head for choices, and score each option as a sequence with one output."""
    return "SequenceClassification" if head == "MultipleChoice" and not _exists(head, config) else head


def _auto_class(head: Head) -> Any:
    return getattr(transformers, f"AutoModelFor{head}")


def _exists(head: Head, config: Any) -> bool:
    return type(config) in _auto_class(head)._model_mapping


def _takes_pretrained_weights(head: Head, config: Any) -> bool:
    """Llama's class for questions gives its base another name than the checkpoints do, and would start from noise."""
    classes = (auto._model_mapping.get(type(config), None) for auto in (_auto_class(head), transformers.AutoModel))
    return len({getattr(found, "base_model_prefix", None) for found in classes}) == 1


def _has_head(config: Any, head: Head) -> bool:
    return any(f"For{head}" in name for name in config.architectures or ())
