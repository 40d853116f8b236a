import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.corpus.sources.decoding import decode_page
from orchestrator.errors import InputError
from tests.corpus.sources.helpers import extract_bytes, jsonl

GERMAN = "Die Brücke über den Fluss wurde im Frühjahr für Fußgänger geöffnet."
JAPANESE = "夜のうちに川の水が増えて、古い木の橋が流されてしまいました。町の人々は新しい橋を作ることにしました。"
RUSSIAN = "Ночью вода в реке поднялась и унесла старый деревянный мост. Жители решили построить новый."
KOREAN = "밤사이 강물이 불어나 오래된 나무 다리가 떠내려갔습니다. 마을 사람들은 새 다리를 놓기로 했습니다."
POLISH = "Zażółć gęślą jaźń, powiedział głośno, idąc przez łąkę w stronę źródła."


@pytest.mark.parametrize(
    ("text", "actual", "declared"),
    [
        (GERMAN, "utf-8", "iso-8859-1"),
        (GERMAN, "cp1252", "utf-8"),
        (GERMAN, "cp1252", "utf-4"),
        (JAPANESE, "shift_jis", "Shift_JIS"),
        (JAPANESE, "shift_jis", ""),
        (JAPANESE, "euc_jp", "utf-8"),
        (JAPANESE, "iso2022_jp", "iso-2022-jp"),
        (KOREAN, "euc_kr", ""),
        (RUSSIAN, "cp1251", "iso-8859-1"),
        (RUSSIAN, "koi8-r", "koi8-r"),
        (POLISH, "iso-8859-2", "iso-8859-2"),
    ],
)
def test_pages_misstate_their_character_set(text, actual, declared):
    assert text in decode_page(f"<p>{text}</p>".encode(actual), declared)
    assert text in decode_page(f'<meta charset="{declared}"><p>{text}</p>'.encode(actual))


def test_one_stray_byte_does_not_garble_a_page():
    assert decode_page(GERMAN.encode() + b"\xe9") == GERMAN


@settings(max_examples=200, derandomize=True)
@given(
    st.binary(), st.sampled_from(["", "utf-16", "hex", "idna", "x-user-defined", "iso-2022-kr", "gb2312", "tis-620"])
)
def test_any_page_decodes_to_valid_text(data, declared):
    text = decode_page(data, declared)
    assert text.encode().decode() == text


@pytest.mark.parametrize(
    ("text", "charset"), [(RUSSIAN, "cp1251"), (JAPANESE, "shift_jis"), (POLISH * 4, "cp1250"), (KOREAN, "cp949")]
)
def test_the_character_set_of_a_file_is_detected(text, charset):
    assert extract_bytes(jsonl([text]).decode().encode(charset)).texts == [text]


@pytest.mark.parametrize("charset", ["mac_roman", "cp850"])
def test_old_mac_and_dos_files_are_not_garbled(charset):
    with pytest.raises(InputError, match="character set is unclear") as error:
        extract_bytes(GERMAN.encode(charset))
    assert error.value.key == "corpus.sources.0.encoding"
    assert extract_bytes(GERMAN.encode(charset), encoding=charset).texts == [GERMAN]


def test_a_stated_encoding_wins():
    assert extract_bytes("Łódź".encode("iso-8859-2"), encoding="iso-8859-2").texts == ["Łódź"]


def test_a_bad_byte_in_a_utf8_file_is_damage_and_not_windows_1252():
    result = extract_bytes(jsonl([GERMAN]) + b'{"text": "caf\xe9"}\n' + jsonl([GERMAN]))
    assert (result.texts, result.dropped) == ([GERMAN, GERMAN], {"damaged": 1})


def test_a_stated_encoding_that_cannot_be_right():
    with pytest.raises(InputError, match="it is not in utf-16") as error:
        extract_bytes(b"Plain ASCII.", encoding="utf-16")
    assert error.value.key == "corpus.sources.0.encoding"


def test_a_mac_file_whose_accents_end_its_words_is_not_garbled_either():
    with pytest.raises(InputError, match="character set is unclear"):
        extract_bytes("In België was één café open, en in Italië geen.".encode("mac_roman"))
