import pytest
import transformers

import orchestrator
from orchestrator.pretrained import pretrained_step
from orchestrator.tokenization.conversion import ORIGIN, files_for_model
from orchestrator.tokenization.encoder import Marker
from orchestrator.tokenization.steps import tokenizer_step
from orchestrator.tokenization.text import Vocabulary
from tests.support.hub import hub_model
from tests.support.jobs import build
from tests.tokenization.helpers import RESERVED, documents, groups

VOCABULARIES = {
    "google-bert/bert-base-cased": Vocabulary(28996, pad=0, unk=100, cls=101, sep=102, mask=103),
    "FacebookAI/roberta-base": Vocabulary(50265, pad=1, unk=3, cls=0, sep=2, mask=50264),
    "distilbert/distilgpt2": Vocabulary(50257, 50256, 50256, 50256, 50256, mask=None),
    "google-t5/t5-small": Vocabulary(32100, pad=0, unk=2, cls=1, sep=1, mask=None, sentinels=100),
}


@pytest.mark.parametrize("name", VOCABULARIES)
@pytest.mark.slow
def test_a_published_tokenizer_keeps_its_ids_and_has_whole_words(name, tmp_path):
    (tmp_path / "own.yaml").write_text(f"tokenizer: {{pretrained: {hub_model(name)}}}")
    config = orchestrator.load(tmp_path / "own.yaml", {"store": tmp_path})
    source = pretrained_step("source", name, "tokenizer.pretrained", "tokenizer", False, store=config.store)
    result = build(tokenizer_step(config, None, source), config, tmp_path)
    vocabulary = Vocabulary(**result.summary["vocabulary"])
    assert vocabulary == VOCABULARIES[name]

    files = {name: file.read() for name, file in result.files.items()}
    shipped = files_for_model(files, causal=True, longest_sequence=8)
    assert shipped | {ORIGIN: files[ORIGIN]} == files
    for file, content in (shipped | {"config.json": b'{"model_type": "modernbert"}'}).items():
        (tmp_path / file).write_bytes(content)
    marker, text = Marker(result.files, vocabulary), documents("en-wikipedia-1")[0][:3000] + "  café\n\t中"
    for folder in (tmp_path / "source", tmp_path):
        published = transformers.AutoTokenizer.from_pretrained(folder)
        assert marker.encoder(text).ids.tolist() == published(text, add_special_tokens=False, verbose=False).input_ids

    spellings = " ".join([*RESERVED, "<|endoftext|>", "<s>", "<pad>"])
    assert set(marker.encoder(spellings).ids) & set(vocabulary.special) <= {vocabulary.unk} - {vocabulary.sep}
    words = ["Antidisestablishmentarianism", "zygotes", "naïvely", "quixotic", "Xochimilco"]
    assert groups(marker, " ".join(words), "word_starts") == words
