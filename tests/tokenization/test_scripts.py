"""No kind of tokenizer loses what spells a word, in any script."""

import io
import random
import threading
import unicodedata
from contextlib import nullcontext
from functools import cache

import pytest
import regex
import transformers
from rich.console import Console
from tokenizers import Tokenizer

from orchestrator import registry
from orchestrator.cli import progress as terminal
from orchestrator.pipeline.running import Run
from orchestrator.tokenization import build
from orchestrator.tokenization.encoder import Marker
from orchestrator.tokenization.kinds import TokenizerKind
from orchestrator.tokenization.text import Vocabulary, normalize
from tests.support.jobs import InProcess
from tests.tokenization.helpers import Held, documents, groups, settings_of

KINDS, SIZE = registry.names("tokenizer"), 480
THAI = "น้ำในแม่น้ำไหลผ่านหมู่บ้านของเราทุกวัน"
PERSIAN = "می\u200cخوانم"
WORDS = ["दूध", "दध", "पानी", "கொடு", "பால்", "がっこう", "パン", "ខ្មែរ", "한국", "мой", "سؤال", "ශ්\u200dරී", PERSIAN, THAI]


@cache
def files_of(kind):
    draw = random.Random(0)
    noise = ["".join(draw.choices("abcdefgh", k=6)) for _ in range(1500)]
    text = "\n".join(" ".join(draw.sample(WORDS, 5) + draw.sample(noise, 8)) for _ in range(200))
    return settings_of(kind, vocab_size=SIZE, lowercase=True, strip_accents=True).learn_files(text)


@pytest.mark.parametrize("kind", KINDS)
def test_marks_joiners_and_long_runs_come_back_from_transformers(kind, tmp_path):
    for name, content in files_of(kind).items():
        (tmp_path / name).write_bytes(content)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    marker = Marker({name: Held(content) for name, content in files_of(kind).items()}, Vocabulary(SIZE))
    for word in [*WORDS, THAI * 9]:
        for typed in (word, unicodedata.normalize("NFD", word)):
            ids = tokenizer(typed, add_special_tokens=False).input_ids
            assert tokenizer.decode(ids).replace(" ", "") == word
            assert marker.encoder(typed).ids.tolist() == ids
    assert tokenizer("FAÇADE bébé").input_ids == tokenizer("facade bebe").input_ids
    assert "bpe" not in kind or len(tokenizer.tokenize(" पानी")) <= 2
    assert groups(marker, f"{PERSIAN} {PERSIAN}", "word_starts") == [PERSIAN] * 2
    around = tokenizer.decode(tokenizer(f"{THAI}𓀀{THAI}").input_ids, skip_special_tokens=True)
    assert around.replace(" ", "").replace("𓀀", "") == THAI * 2


@pytest.mark.parametrize("kind", ["unigram", "wordpiece"])
def test_stripping_keeps_every_mark_that_belongs_to_a_script(kind):
    settings = settings_of(kind, strip_accents=True)
    own_marks = r"(?V1)[\p{M}--[\p{Inherited}\p{Hebrew}]]"
    marks = [*regex.findall(own_marks, "".join(map(chr, range(0xD800)))), "\u3099", "\u309a"]
    text = unicodedata.normalize("NFC", " ".join(marks))
    assert normalize(text, settings) == text
    assert normalize("Việt άλφα за́мок كَتَبَ שָׁלוֹם її ≠", settings) == "Viet αλφα замок كتب שלום її ≠"


def test_the_terminal_hears_of_a_trainer_that_is_still_at_work(workshop, monkeypatch):
    heard, learn = threading.Event(), TokenizerKind.learn_files

    class Screen(io.StringIO):
        def write(self, text):
            if "so far, 400 wordpiece pieces from" in text:
                heard.set()

    monkeypatch.setattr(terminal, "_SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr(build, "_SECONDS_BETWEEN_TICKS", 0.01)
    monkeypatch.setattr(TokenizerKind, "learn_files", lambda *given: heard.wait(60) and learn(*given))
    config = workshop.config("tokenizer={kind: wordpiece, vocab_size: 400}")
    progress = terminal.LineProgress(Console(file=Screen(), soft_wrap=True))
    Run(config, "tokenizer", False).execute(progress, cluster=lambda: nullcontext(InProcess()))
    assert heard.is_set()


@pytest.mark.parametrize("kind", ["wordpiece", "unigram_wordpiece", "word_bpe"])
def test_a_rare_letter_of_the_language_is_never_unknown(kind):
    text = "\n".join([*documents("nl-europarl", 200_000), "reünie, vóór, coöperatie, crème, á, жук"])
    tokenizer = Tokenizer.from_buffer(settings_of(kind, vocab_size=1500).learn_files(text)["tokenizer.json"])
    assert "[UNK]" not in tokenizer.encode("überhaupt Ürümqi één máár föhn scène").tokens
    assert "[UNK]" in tokenizer.encode("жук").tokens
