"""ELMo (Peters et al. 2018): a character CNN reads each word, and two stacks of LSTMs read the words, one each way.

It takes WordPiece ids as any other model does. Their pieces only spell the words, and each gets its word's vectors.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, initialization
from transformers.modeling_outputs import BaseModelOutput

from orchestrator.plugins import register_model

PADDING, WORD_START, WORD_END, CHARACTERS = range(256, 260)
CONTINUATION = "##"


class Words(NamedTuple):
    of_pieces: np.ndarray
    """For each piece, the number of its word in its row."""
    ids: np.ndarray
    """For each word, the id of its piece, or -1 if it has several."""
    counts: np.ndarray


class Speller:
    """Joins WordPiece ids into words again, and spells those in bytes."""

    def __init__(self, pieces: Sequence[str], special: Collection[int], width: int) -> None:
        """A word is spelt in `width` characters, with the marks for its start and its end. A longer one is cut."""
        self._width = width
        self._continues = np.array([piece.startswith(CONTINUATION) and piece != CONTINUATION for piece in pieces])
        self._is_special = np.isin(np.arange(len(pieces)), list(special))
        # No UTF-8 text has the byte 255, so no word is spelt as a special token is.
        spelt = [
            b"\xff" * bool(is_special) + piece[2 * continues :].encode()
            for piece, continues, is_special in zip(pieces, self._continues, self._is_special, strict=True)
        ]
        self._lengths = np.array([len(text) for text in spelt])
        self._starts, self._bytes = np.cumsum(self._lengths) - self._lengths, np.frombuffer(b"".join(spelt), np.uint8)

    def words(self, pieces: np.ndarray, present: np.ndarray) -> Words:
        """Padding follows the text."""
        opens = (
            ~self._continues[pieces] | np.pad(self._is_special[pieces], ((0, 0), (1, 0)), constant_values=True)[:, :-1]
        )
        opens &= present
        numbers, counts = np.cumsum(opens, axis=1) - 1, opens.sum(1)
        ids = np.full((len(pieces), counts.max()), -1)
        is_whole = opens & np.pad(opens | ~present, ((0, 0), (0, 1)), constant_values=True)[:, 1:]
        ids[np.nonzero(is_whole)[0], numbers[is_whole]] = pieces[is_whole]
        return Words(numbers, ids, counts)

    def spell(self, pieces: np.ndarray, present: np.ndarray, words: Words) -> np.ndarray:
        """`[rows, words, width]`."""
        owners = (words.of_pieces + words.ids.shape[1] * np.arange(len(pieces))[:, None])[present]
        lengths = self._lengths[pieces[present]]
        steps = np.arange(lengths.sum())
        text = self._bytes[steps + np.repeat(self._starts[pieces[present]] - (np.cumsum(lengths) - lengths), lengths)]
        owners = np.repeat(owners, lengths)
        sizes = np.bincount(owners, minlength=words.ids.size)
        places = 1 + steps - (np.cumsum(sizes) - sizes)[owners]
        fits = places < self._width - 1
        characters = np.full((words.ids.size, self._width), PADDING)
        characters[:, 0] = WORD_START
        characters[owners[fits], places[fits]] = text[fits]
        characters[np.arange(len(sizes)), np.minimum(sizes + 1, self._width - 1)] = WORD_END
        return characters.reshape(*words.ids.shape, self._width)


class ElmoConfig(PreTrainedConfig):
    model_type = "elmo"

    vocab_size: int = 0
    hidden_size: int = 1024
    """Of both directions together."""
    num_hidden_layers: int = 2
    num_attention_heads: int = 1
    """It has none, and the table of sizes gives every model some."""
    cell_size: int = 4096
    character_size: int = 16
    filters: list[int] | tuple[int, ...] = (32, 32, 64, 128, 256, 512, 1024)
    """How many there are of width 1, 2, and so on."""
    highway_layers: int = 2
    word_width: int = 50
    dropout: float | int = 0.1
    pad_token_id: int | None = 0
    pieces: list[str] | None = None
    special_ids: list[int] | None = None


class _WordReader(nn.Module):
    def __init__(self, config: ElmoConfig) -> None:
        super().__init__()
        size, width = sum(config.filters), config.character_size
        self.characters = nn.Embedding(CHARACTERS, width)
        self.convolutions = nn.ModuleList(nn.Conv1d(width, count, span) for span, count in enumerate(config.filters, 1))
        self.highways = nn.ModuleList(nn.Linear(size, 2 * size) for _ in range(config.highway_layers))
        self.projection = nn.Linear(size, config.hidden_size // 2)

    def forward(self, characters: Tensor) -> Tensor:
        embedded = self.characters(characters).transpose(1, 2)
        states = torch.cat([convolution(embedded).amax(-1) for convolution in self.convolutions], -1).relu()
        for highway in self.highways:
            changed, gate = highway(states).chunk(2, -1)
            states = torch.lerp(states, changed.relu(), (gate - 2).sigmoid())  # The gates start nearly shut.
        return self.projection(states)


class _Direction(nn.Module):
    def __init__(self, config: ElmoConfig) -> None:
        super().__init__()
        width = config.hidden_size // 2
        self.layers = nn.ModuleList(
            nn.LSTM(width, config.cell_size, proj_size=width, batch_first=True) for _ in range(config.num_hidden_layers)
        )
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, words: Tensor) -> Tensor:
        states = [words]
        for depth, layer in enumerate(self.layers):
            output = layer(self.dropout(states[-1]))[0]
            states.append(output + states[-1] if depth else output)
        return torch.stack(states)


@register_model("AutoModel")
class ElmoModel(PreTrainedModel):
    config_class = ElmoConfig
    config: ElmoConfig

    def __init__(self, config: ElmoConfig) -> None:
        super().__init__(config)
        self.reader, self.forwards, self.backwards = _WordReader(config), _Direction(config), _Direction(config)
        self.post_init()

    @cached_property
    def speller(self) -> Speller:
        return Speller(self.config.pieces or [], self.config.special_ids or [], self.config.word_width)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, output_hidden_states: bool = False, **unused: Any
    ) -> BaseModelOutput:
        """`hidden_states` has the word's own vector, twice, and then each layer's two directions side by side."""
        states, words = self.read(input_ids, attention_mask)
        rows = torch.arange(len(input_ids), device=input_ids.device)[:, None]
        layers = states[:, rows, torch.from_numpy(words.of_pieces).to(input_ids.device)].unbind()
        return BaseModelOutput(last_hidden_state=layers[-1], hidden_states=layers if output_hidden_states else None)

    def read(self, input_ids: Tensor, attention_mask: Tensor | None) -> tuple[Tensor, Words]:
        """`[layers, rows, words, hidden_size]`."""
        pieces, device = input_ids.cpu().numpy(), input_ids.device
        present = np.ones(pieces.shape, bool) if attention_mask is None else attention_mask.bool().cpu().numpy()
        words = self.speller.words(pieces, present)
        characters = torch.from_numpy(self.speller.spell(pieces, present, words))
        distinct, which = characters.flatten(0, 1).unique(dim=0, return_inverse=True)
        vectors = self.reader(distinct.to(device))[which.view(words.ids.shape).to(device)]

        rows, places = torch.arange(len(pieces), device=device)[:, None], np.arange(words.ids.shape[1])
        counts = words.counts[:, None]
        mirrored = torch.from_numpy(np.where(places < counts, counts - 1 - places, places)).to(device)
        return torch.cat(
            [self.forwards(vectors), self.backwards(vectors[rows, mirrored])[:, rows, mirrored]], -1
        ), words

    def get_input_embeddings(self) -> nn.Embedding:
        return self.reader.characters

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        for name, weight in module.named_parameters(recurse=False):
            if isinstance(module, nn.Embedding):
                initialization.uniform_(weight, -1, 1)
            elif weight.dim() > 1:
                initialization.normal_(weight, std=weight.shape[1:].numel() ** -0.5)
            elif name.startswith("bias_ih"):  # The second quarter is the forget gate's, which starts open.
                initialization.copy_(weight, torch.arange(len(weight)) * 4 // len(weight) == 1)
            else:
                initialization.zeros_(weight)
