"""Moves a pretrained model to another vocabulary.

A new token starts as a mean of the shared tokens that the corpus uses as it does, as in FOCUS (arXiv 2305.14481), and
of its old pieces. The output layer is then shifted until the model predicts each token as often as the corpus has it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from orchestrator.config.model import ModelConfig
from orchestrator.data.shards import Part, Shard, parts_of, token_counts
from orchestrator.models.architectures import Architecture, token_ids, vocabulary_keys
from orchestrator.models.building import architecture_of, empty_model, output_bias_names, skeleton
from orchestrator.models.forward import Predictor
from orchestrator.models.loading import ContinuedWeights, StoredModel, class_named, fits_in_memory
from orchestrator.steps.step import Result
from orchestrator.store.folder import Folder
from orchestrator.tokenization.build import tokenizer_of, vocabulary_of
from orchestrator.tokenization.pieces import Pieces
from orchestrator.tokenization.text import SPELLINGS, Vocabulary

_FILE = "embeddings.safetensors"
_KEY = "model.pretrained"


def moved_model(start: StoredModel, vocabulary: Vocabulary, result: Result | None) -> StoredModel:
    """`start` as the `embeddings` step leaves it. `plan` has no `result` yet, and needs only the shapes."""
    if result is None:
        return StoredModel(start.key, _moved_config(start.config, vocabulary))
    return StoredModel(start.key, result.summary["config"], {**start.files, **result.files})


def move(needs: Mapping[str, Result], output: Folder) -> dict[str, Any]:
    """Writes the tensors that depend on the vocabulary, and returns the summary of the `embeddings` step."""
    pretrained, vocabulary = needs["pretrained"], Vocabulary(**needs["tokenizer"].summary["vocabulary"])
    start = StoredModel(_KEY, pretrained.summary["config"], pretrained.files)
    architecture = architecture_of(ModelConfig(), start.config)
    theirs = tokenizer_of(pretrained)
    ours = Tokenizer.from_buffer(needs["tokenizer"].files["tokenizer.json"].read())
    before = _transformers_config(start.config)
    if theirs.get_vocab().items() <= ours.get_vocab().items() and vocabulary.size <= before.vocab_size:
        return {"config": start.config}

    published = _moved_config(start.config, vocabulary)
    config, stored = _transformers_config(published), ContinuedWeights(start, skeleton(before))
    is_whole = not stored.missing()
    shares = _shares(theirs, ours, vocabulary, before.vocab_size, architecture.causal)
    shared = sum(len(mixture) == 1 for mixture in shares)
    if "tokens" in needs:
        shares = _with_neighbours(shares, needs["tokens"], vocabulary)
    tensors = {
        name: _mix(old.movedim(axis, 0), shares).movedim(0, axis).contiguous()
        for name, axis in _axes_of(vocabulary_keys(before), before).items()
        if (old := stored(name)) is not None
    }
    if shift := _position_shift(architecture, before, vocabulary):
        for name in _axes_of(["max_position_embeddings"], before):
            if (table := stored(name)) is not None:
                tensors[name] = table[(torch.arange(config.max_position_embeddings) - shift).clamp(min=0)]

    predicts_tokens = architecture.objective == "clm" or (
        architecture.objective == "mlm" and vocabulary.mask is not None
    )
    if (
        is_calibrated := predicts_tokens
        and is_whole
        and "tokens" in needs
        and fits_in_memory(skeleton(config).num_parameters())
    ):
        model = empty_model(config).eval().requires_grad_(False)
        for name, weight in model.named_parameters():
            weight.data = tensors[name] if name in tensors else stored(name)
        _calibrate(Predictor(model, architecture), needs["tokens"], vocabulary)  # It changes `tensors` in place.
    output.write(_FILE, safetensors.torch.save(tensors))
    return {
        "config": published,
        "old_size": before.vocab_size,
        "shared": shared,
        "calibrated": is_calibrated,
        "segments": "token_type_ids" in theirs.model_input_names,
    }


def _transformers_config(published: Mapping[str, Any]) -> Any:
    name = architecture_of(ModelConfig(), published).model_class
    return class_named(name).config_class.from_dict({**published, "architectures": [name], "dtype": "float32"})


def _moved_config(published: Mapping[str, Any], vocabulary: Vocabulary) -> dict[str, Any]:
    architecture, config = architecture_of(ModelConfig(), published), _transformers_config(published)
    ids = token_ids(vocabulary, architecture.causal)
    changes = {key: number for key, number in ids.items() if getattr(config, key, None) is not None}
    if shift := _position_shift(architecture, config, vocabulary):
        changes["max_position_embeddings"] = config.max_position_embeddings + shift
    changes |= dict.fromkeys(vocabulary_keys(config), vocabulary.size)
    stale = {"tokenizer_class", *(key for key, meant in config.attribute_map.items() if meant in changes)}
    return {key: value for key, value in published.items() if key not in stale} | changes


def _position_shift(architecture: Architecture, config: Any, vocabulary: Vocabulary) -> int:
    """RoBERTa's positions start after the id of its padding token, so their table has to move with that."""
    if getattr(config, "pad_token_id", None) is None:
        return 0
    return architecture.first_position(vocabulary.pad) - architecture.first_position(config.pad_token_id)


def _axes_of(keys: list[str], config: Any) -> dict[str, int]:
    """The weights that grow with some of the config's sizes, each with the axis along which it does."""
    grown = type(config).from_dict(config.to_dict() | {key: getattr(config, key) + 1 for key in keys})
    pairs = zip(skeleton(config).named_parameters(), skeleton(grown).parameters(), strict=True)
    return {
        name: axis
        for (name, weight), other in pairs
        for axis in range(weight.dim())
        if weight.shape[axis] != other.shape[axis]
    }


Mixture = dict[int, float]
"""Old ids with their shares, which add up to 1. It is empty for a token that the old tokenizer cannot spell."""


def _shares(theirs: Any, ours: Tokenizer, vocabulary: Vocabulary, rows: int, causal: bool) -> list[Mixture]:
    """For each new id. A long piece says more of a word than a short one, so it counts by its bytes."""
    old, new = Pieces(theirs.backend_tokenizer), Pieces(ours)
    roles = {getattr(vocabulary, role): getattr(theirs, f"{role}_token_id") for role in SPELLINGS}
    if causal or roles[vocabulary.sep] is None:  # Whatever ended a document still does.
        roles[vocabulary.sep] = vocabulary_of(theirs).sep if theirs.eos_token_id is None else theirs.eos_token_id
    special, shares = set(vocabulary.special), list[Mixture]()
    for number in range(vocabulary.size):
        piece = ours.id_to_token(number) or ""
        if number in special:
            found = [roles[number] if number in roles else old.ids.get(piece)]
        elif piece in old.ids and old.marks == new.marks:
            found = [old.ids[piece]]
        else:
            found = [one for one in old.cut(new.spelling(piece)) if one != theirs.unk_token_id]
        sizes: Mixture = {}
        for one in found:
            if one is not None and one < rows:
                size = len(old.spelling(theirs.convert_ids_to_tokens(one)).strip())
                sizes[one] = sizes.get(one, 0) + max(size, 1)
        shares.append({one: size / sum(sizes.values()) for one, size in sizes.items()})
    return shares


_MOST_TOKENS, _LEAST_COUNT, _CONTEXTS, _WINDOW, _DIMENSIONS, _ROWS_AT_ONCE = 20_000_000, 10, 2048, 2, 100, 1024
_SPELT_SHARE = 0.25


def _with_neighbours(shares: list[Mixture], tokens: Result, vocabulary: Vocabulary) -> list[Mixture]:
    """The pieces that spell a token keep a share, and all of it if the token is too rare to have neighbours."""
    vectors, counts = _token_vectors(tokens, vocabulary)
    is_known, is_shared = counts >= _LEAST_COUNT, torch.tensor([len(mixture) == 1 for mixture in shares])
    is_known[list(vocabulary.special)] = False
    anchors, others = ((is_known & kind).nonzero()[:, 0] for kind in (is_shared, ~is_shared))
    if not len(anchors):
        return shares
    old_ids, mixed = [next(iter(shares[anchor])) for anchor in anchors], list(shares)
    for numbers in others.split(_ROWS_AT_ONCE):
        for number, weights in zip(numbers.tolist(), _sparsemax(vectors[numbers] @ vectors[anchors].T), strict=True):
            spelt = _SPELT_SHARE if shares[number] else 0
            mixture = {one: spelt * share for one, share in shares[number].items()}
            for place in weights.nonzero()[:, 0].tolist():
                mixture[old_ids[place]] = mixture.get(old_ids[place], 0) + (1 - spelt) * float(weights[place])
            mixed[number] = mixture
    return mixed


def _token_vectors(tokens: Result, vocabulary: Vocabulary) -> tuple[Tensor, Tensor]:
    """Unit vectors that are alike for tokens that have the same tokens before and after them, and the tokens' counts.

    FOCUS trains fastText for this. Factorised pointwise mutual information takes seconds, and no other library.
    """
    parts = _some_parts(tokens, np.random.default_rng(0))
    share = _MOST_TOKENS / sum(part.stop - part.start for part in parts)
    texts = [Shard(part.file.read()).tokens[part.start : part.stop] for part in parts]
    text = torch.from_numpy(np.concatenate([one[: int(share * len(one))] for one in texts]).astype(np.int64))
    counts = torch.bincount(text, minlength=vocabulary.size)
    contexts = counts.argsort(descending=True, stable=True).argsort()[text]
    pairs = torch.zeros(vocabulary.size, 2, _CONTEXTS)
    for distance in range(1, _WINDOW + 1):
        early, late = slice(None, -distance), slice(distance, None)
        for side, (own, other) in enumerate(((early, late), (late, early))):
            is_common = contexts[other] < _CONTEXTS
            places = (text[own][is_common], contexts[other][is_common])
            pairs[:, side].index_put_(places, torch.tensor(1 / distance), accumulate=True)
    pairs = pairs.flatten(1)
    usual = pairs.sum(0) ** 0.75  # As word2vec does, so that a rare context counts for less.
    pairs /= pairs.sum(1, keepdim=True) + 1
    information = pairs.div_(usual / usual.sum() + 1e-12).log_().clamp_(min=0)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        rows, sizes, _ = torch.svd_lowrank(information, _DIMENSIONS, niter=4)
    return nn.functional.normalize(rows * sizes.sqrt()), counts


def _sparsemax(scores: Tensor) -> Tensor:
    """Like softmax, but only the highest few of each row get a share."""
    ranked = scores.sort(descending=True).values
    thresholds = (ranked.cumsum(1) - 1) / torch.arange(1, scores.shape[1] + 1)
    return (scores - thresholds.amax(1, keepdim=True)).clamp(min=0)


def _some_parts(tokens: Result, random: np.random.Generator) -> list[Part]:
    parts = parts_of(tokens, "train")
    return [parts[index] for index in random.permutation(len(parts))[:_MOST_SHARDS]]


def _mix(old: Tensor, shares: list[Mixture]) -> Tensor:
    rows = old.reshape(len(old), -1)
    sizes = torch.tensor([len(mixture) for mixture in shares])
    ids = torch.tensor([one for mixture in shares for one in mixture])
    weights = torch.tensor([share for mixture in shares for share in mixture.values()])
    new = nn.functional.embedding_bag(ids, rows, sizes.cumsum(0) - sizes, mode="sum", per_sample_weights=weights)
    new[sizes == 0] = rows.mean(0)
    return new.view(len(shares), *old.shape[1:])


_SEQUENCES, _LENGTH, _PREDICTED_SHARE, _MOST_SHARDS = 96, 128, 0.15, 16
_SEQUENCES_AT_ONCE, _ROUNDS, _RIDGE = 8, 4, 1e-3


def _calibrate(predictor: Predictor, tokens: Result, vocabulary: Vocabulary) -> None:
    """The old model has the token frequencies of other languages and pieces, and a mean of embeddings has none."""
    model, architecture = predictor.model, predictor.architecture
    layer = model.get_output_embeddings()
    length = min(_LENGTH, architecture.longest_input(model.config) or _LENGTH)
    if layer is None or not (batches := _sample(tokens, vocabulary, length, architecture.causal)):
        return
    labels = torch.cat([batch[2] for batch in batches])

    def predict() -> Tensor:
        return torch.cat([predictor(ids, positions) for ids, positions, _ in batches])

    seen: list[Tensor] = []
    with layer.register_forward_pre_hook(lambda _, given: seen.append(given[0].flatten(0, -2))):
        logits = predict()
    counts = torch.tensor(token_counts(tokens))
    wanted, offsets = (counts / counts.sum()).log(), torch.zeros(len(counts))
    for _ in range(_ROUNDS):
        offsets += wanted - (logits + offsets).log_softmax(1).logsumexp(0) + np.log(len(logits))
    offsets -= offsets @ wanted.exp()
    if output_bias_names(model):
        layer.bias += offsets
    elif seen and len(layer.weight) == len(offsets):
        # Hidden states have a large part in common, and a step along that direction acts as a bias would.
        states = torch.cat(seen).double()
        gram = states.T @ states
        direction = torch.linalg.solve(gram + _RIDGE * gram.trace() * torch.eye(len(gram)), states.sum(0)).float()
        products = states[:_LENGTH].float() @ layer.weight.T
        scale = (logits[:_LENGTH] * products).sum() / products.square().sum()  # Some models scale their logits.
        unchanged = layer.weight.clone()
        layer.weight += torch.outer(offsets / scale, direction)
        # Tied weights change the input too, which can cost more than the output gains.
        if not nn.functional.cross_entropy(predict(), labels) < nn.functional.cross_entropy(logits, labels):
            layer.weight.copy_(unchanged)


def _sample(tokens: Result, vocabulary: Vocabulary, length: int, causal: bool) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Batches of training text: the ids, the positions to predict, and their labels."""
    random = np.random.default_rng(0)
    parts = [part for part in _some_parts(tokens, random) if part.stop - part.start > length]
    if not parts:
        return []
    sizes, windows = np.array([part.stop - part.start for part in parts]), []
    for part, count in zip(parts, random.multinomial(_SEQUENCES, sizes / sizes.sum()), strict=True):
        starts = random.integers(part.start, part.stop - length, count)
        windows.append(Shard(part.file.read()).tokens[starts[:, None] + np.arange(length + 1)].astype(np.int64))
    batches = []
    for text in torch.from_numpy(np.concatenate(windows)).split(_SEQUENCES_AT_ONCE):
        ids, labels = text[:, :-1].clone(), text[:, 1:] if causal else text[:, :-1]
        chosen = torch.from_numpy(random.random(ids.shape) < _PREDICTED_SHARE)
        if not causal:
            ids[:, 0], ids[:, -1], chosen[:, [0, -1]] = vocabulary.cls, vocabulary.sep, False
            ids[chosen] = vocabulary.mask or 0
        batches.append((ids, chosen.flatten().nonzero()[:, 0], labels[chosen]))
    return batches
