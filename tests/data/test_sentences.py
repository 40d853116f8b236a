"""The rules of masking and of the input formats, on a text in which each token's id says where it stands."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import orchestrator
from orchestrator.data.masking import choose
from orchestrator.data.shards import Part, pack_shard
from orchestrator.errors import InputError
from orchestrator.objectives.base import objective_of
from orchestrator.store.cache import FileCache
from orchestrator.store.folder import Folder
from orchestrator.tokenization.text import Vocabulary

IDS = Vocabulary(60_000)
FIRST, LENGTH = 5, 64
FORMATS = ["packed", "full_sentences", "doc_sentences", "segment_pair", "sentence_pair"]
seeds = st.integers(0, 2**32)


class Text:
    def __init__(self, folder, seed=0, documents=150, most_sentences=12, longest_sentence=25):
        generator = np.random.default_rng(seed)
        counts = generator.integers(1, most_sentences + 1, documents)
        lengths = generator.integers(3, longest_sentence, counts.sum())
        starts = np.cumsum(lengths) - lengths
        document_starts = starts[np.cumsum(counts) - counts]
        self.size = int(lengths.sum())
        self.tokens = np.arange(self.size) + FIRST
        self.tokens[np.append(document_starts[1:], self.size) - 1] = IDS.sep
        self.opens_sentence = np.isin(np.arange(self.size), starts)
        self.opens_word = (generator.random(self.size) < 0.6) | self.opens_sentence
        self.document = np.searchsorted(document_starts, np.arange(self.size), side="right")
        store = Folder(str(folder))
        shard = pack_shard(self.tokens.astype(np.uint16), document_starts, self.opens_word, self.opens_sentence)
        store.write("shard", shard)
        self.parts, self.cache = [Part(store.written["shard"], 0, "en", 0, self.size)], FileCache(folder, 1 << 30)

    def epochs(self, count=1, first=0, seed=0, **keys):
        """The rows of some epochs, as one batch."""
        config = orchestrator.load("quickstart", {"objective": None} | {f"objective.{key}": keys[key] for key in keys})
        objective = objective_of(config, IDS)
        sequences = objective.sequences(self.parts, np.ones(len(self.parts)), LENGTH, seed, self.cache)
        positions = np.arange(first * sequences.epoch_size, (first + count) * sequences.epoch_size)
        return Batch(objective.batch(sequences.rows(sequences.examples(positions))))

    def ends_sentence(self, place):
        return self.tokens[place + 1] == IDS.sep or self.opens_sentence[place + 1]


class Batch(dict):
    @property
    def original(self):
        tokens = self["input_ids"].copy()
        tokens.ravel()[self["positions"]] = self["labels"]
        return tokens

    @property
    def chosen(self):
        chosen = np.zeros(self["input_ids"].shape, bool)
        chosen.ravel()[self["positions"]] = True
        return chosen

    @property
    def segments(self):
        """For each row, the places in the text of each run between [SEP]s."""
        rows = (np.split(row[1:], np.flatnonzero(row[1:] == IDS.sep) + 1)[:-1] for row in self.original)
        return [[run[:-1] - FIRST for run in row] for row in rows]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return Text(tmp_path_factory.mktemp("text"))


@pytest.mark.parametrize("unit", ["subword", "word", "ngram"])
@pytest.mark.parametrize(("rate", "masked", "random"), [(0.15, 0.8, 0.1), (0.4, 0.85, 0), (0.25, 0.5, 0.4)])
def test_the_rate_and_the_split_are_those_asked_for(text, unit, rate, masked, random):
    batch = text.epochs(10, unit=unit, mask_rate=rate, masked_share=masked, random_share=random)
    shown, labels = batch["input_ids"][batch.chosen], batch["labels"]
    assert len(labels) / (batch.original >= FIRST).sum() == pytest.approx(rate, abs=0.006)
    assert (shown == IDS.mask).mean() == pytest.approx(masked, abs=0.012)
    assert (shown == labels).mean() == pytest.approx(1 - masked - random, abs=0.012)
    assert (shown[shown != IDS.mask] >= FIRST).all()


@settings(max_examples=25)
@given(seeds, st.sampled_from(["word", "ngram"]), st.sampled_from(FORMATS), st.sampled_from(["none", "nsp", "sop"]))
def test_words_go_whole_and_specials_never_in_every_combination(text, seed, unit, input_format, task):
    batch = text.epochs(seed=seed, unit=unit, input_format=input_format, sentence_task=task)
    tokens, chosen = batch.original, batch.chosen
    assert (tokens[chosen] >= FIRST).all()
    assert (tokens[:, 0] == IDS.cls).all()
    assert np.array_equal(batch.get("attention_mask", tokens >= 0), tokens != IDS.pad)
    continues = (tokens[:, :-1] >= FIRST) & (tokens[:, 1:] >= FIRST) & ~text.opens_word[tokens[:, 1:] - FIRST]
    assert (continues & chosen[:, 1:]).any()
    assert np.array_equal(chosen[:, 1:][continues], chosen[:, :-1][continues])


def test_ngrams_have_alberts_lengths(text):
    # Rows so long that runs seldom touch, and that the budget seldom cuts one short.
    everywhere = np.ones((20, 100_000), bool)
    chosen = choose(everywhere, everywhere, np.arange(20, dtype=np.uint64), 0.004, longest=3)
    edges = np.flatnonzero(np.diff(np.pad(chosen, ((0, 0), (1, 1))).ravel().astype(int)))
    shares = np.bincount(edges[1::2] - edges[::2]) / (len(edges) / 2)
    assert shares[1:4] == pytest.approx([6 / 11, 3 / 11, 2 / 11], abs=0.025)
    longer = [text.epochs(unit=unit).chosen for unit in ("word", "ngram")]
    assert (longer[1][:, 1:] & longer[1][:, :-1]).sum() > 1.2 * (longer[0][:, 1:] & longer[0][:, :-1]).sum()


@pytest.mark.parametrize("input_format", FORMATS)
def test_static_masks_recur_and_dynamic_ones_do_not(text, input_format):
    def distinct(**keys):
        keys |= {"input_format": input_format, "sentence_task": "nsp" if "pair" in input_format else "none"}
        return [len({row.tobytes() for row in text.epochs(count, **keys)["input_ids"]}) for count in (6, 12)]

    (once, still), (thrice, again) = distinct(masking="static", copies=1), distinct(masking="static", copies=3)
    assert (still, again) == (once, thrice)
    assert thrice == pytest.approx(3 * once, rel=0.1)
    some, twice_as_many = distinct(masking="dynamic")
    assert twice_as_many > 1.7 * some > 1.7 * thrice


@settings(max_examples=10)
@given(seeds, st.sampled_from(["full_sentences", "doc_sentences"]))
def test_whole_sentences_cover_the_text_once(tmp_path_factory, seed, input_format):
    text = Text(tmp_path_factory.mktemp("text"), seed, documents=40)
    rows = text.epochs(2, seed=seed, input_format=input_format).segments
    for row in rows:
        assert all(text.opens_sentence[run[0]] and text.ends_sentence(run[-1]) for run in row)
        assert all(len(set(text.document[run])) == 1 for run in row)
    assert (max(map(len, rows)) > 1) == (input_format == "full_sentences")
    seen = np.bincount(np.concatenate([run for row in rows for run in row]), minlength=text.size)
    expected = {2} if input_format == "doc_sentences" else {1, 2}  # Only there does the batch grow to hold it all.
    assert set(seen[text.tokens != IDS.sep].tolist()) == expected


def test_a_sentence_longer_than_a_sequence_loses_nothing(tmp_path):
    text = Text(tmp_path, documents=20, longest_sentence=300)
    places = np.concatenate([run for row in text.epochs(input_format="doc_sentences").segments for run in row])
    assert np.array_equal(np.sort(places), np.flatnonzero(text.tokens != IDS.sep))


@pytest.mark.parametrize("input_format", ["segment_pair", "sentence_pair"])
@pytest.mark.parametrize("task", ["nsp", "sop"])
@pytest.mark.parametrize("most_sentences", [1, 12])
def test_labels_are_balanced_and_true(tmp_path, task, input_format, most_sentences):
    text = Text(tmp_path, documents=400, most_sentences=most_sentences)
    batch = text.epochs(40 // most_sentences, sentence_task=task, input_format=input_format)
    labels = batch["sentence_labels"]
    assert labels.mean() == pytest.approx(0.5, abs=0.04)
    for (first, second), label, types in zip(batch.segments, labels, batch["token_type_ids"], strict=True):
        assert all(len(run) and np.array_equal(run, np.arange(run[0], run[-1] + 1)) for run in (first, second))
        is_one_document = len(set(text.document[[*first, *second]])) == 1
        assert is_one_document == (task == "sop" or label == 0)
        if is_one_document:
            assert first[-1] < second[0] if label == 0 else second[-1] < first[0]
        assert np.flatnonzero(types).tolist() == list(range(len(first) + 2, len(first) + len(second) + 3))


def test_a_sentence_pair_is_two_sentences_and_the_batch_grows_to_the_same_tokens(text):
    batch = text.epochs(sentence_task="nsp", input_format="sentence_pair")
    assert (batch.original >= FIRST).sum() == pytest.approx(text.size, rel=0.1)
    assert batch["input_ids"].shape[1] < LENGTH
    assert all(text.opens_sentence[run[1:]].sum() == 0 for row in batch.segments for run in row)


def test_a_pairs_length_does_not_give_its_label_away(tmp_path):
    batch = Text(tmp_path, documents=40, most_sentences=150).epochs(5, sentence_task="nsp")
    lengths, labels = (batch.original != IDS.pad).sum(1), batch["sentence_labels"]
    full = [(lengths[labels == label] == LENGTH).mean() for label in (0, 1)]
    assert 0.7 < full[0] < 0.9  # A tenth are short by design, and some more at the end of a document.
    assert full[1] == pytest.approx(full[0], abs=0.06)


def test_nsp_looks_beyond_a_part_of_one_document_and_refuses_a_corpus_of_one(tmp_path):
    text = Text(tmp_path, documents=2, most_sentences=200)
    (whole,), middle = text.parts, int(np.searchsorted(text.document, 2))
    text.parts = [Part(whole.file, 0, "en", 0, middle), Part(whole.file, 0, "nl", middle, text.size)]
    batch = text.epochs(3, sentence_task="nsp")
    apart = [text.document[first[0]] != text.document[second[0]] for first, second in batch.segments]
    assert apart == batch["sentence_labels"].tolist()
    del text.parts[1]
    with pytest.raises(InputError, match="needs a second document"):
        text.epochs(3, sentence_task="nsp")
