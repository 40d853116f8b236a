"""Files as people save them give the clean file's examples, and a wrong one a message with its file and line."""

import csv
import gzip
import io
import json
import tempfile
from pathlib import Path
from typing import get_args

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from orchestrator.config.evaluate import FormatName
from orchestrator.errors import InputError
from orchestrator.evaluation import readers
from orchestrator.evaluation.dataset import FORMATS
from orchestrator.evaluation.examples import match_with_model
from tests.corpus.sources.helpers import arrow, tarred, write_files, zipped
from tests.evaluation.helpers import dataset

ROWS = [('"Très bien, she said', "pos"), ("NA", "None"), ('a 5" disk\u2028of "jazz"', "neg")]
TSV = "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS)


@pytest.fixture
def write(tmp_path):
    def write(content, name="file.tsv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


def pairs(path, kind="classification", **keys):
    return [(*one.texts, one.label) for one in dataset(kind, test=path, **keys).tests[""]]


def as_csv(rows, **options):
    stream = io.StringIO()
    csv.writer(stream, **options).writerows([("text", "label"), *rows])
    return stream.getvalue()


def squad(**question):
    entry = {"id": "q7", "question": "Who?", "answers": [{"text": "Ada", "answer_start": 7}]} | question
    return json.dumps({"data": [{"paragraphs": [{"context": "It was Ada.", "qas": [entry]}]}]}, indent=1)


def test_the_config_names_every_format():
    assert set(get_args(FormatName)) == set(FORMATS)


@pytest.mark.parametrize(
    "content",
    [
        TSV.encode("utf-8-sig"),
        TSV.encode("utf-16"),
        TSV.replace("\n", "\r\n"),
        TSV.replace("\n", "\r"),
        TSV.replace("\n", "\r\r\n"),
        TSV.replace("\n", "\t\n") + "\n\t\n\n",
        TSV.rstrip(),
        gzip.compress(TSV.encode()),
        as_csv(ROWS),
        "sep=|\r\n" + as_csv(ROWS, delimiter="|"),
        TSV.replace("text\tlabel", "Text\tLABEL"),
        as_csv(ROWS, delimiter=";"),
        as_csv(ROWS, delimiter="\t"),
        as_csv(ROWS, delimiter="\t", quoting=csv.QUOTE_ALL),
        "".join(json.dumps({"text": text, "label": label}, ensure_ascii=False) + "\n" for text, label in ROWS),
        json.dumps([{"text": text, "label": label} for text, label in ROWS], indent=1),
        json.dumps({"version": 1, "data": [{"Text": text, "label": label} for text, label in ROWS]}),
        TSV + TSV.partition("\n")[0],
        zipped({"README.md": b"About", "set/rows.tsv": TSV.encode()}),
        gzip.compress(tarred({"rows.tsv.gz": gzip.compress(TSV.encode())})),
        arrow(dict(zip(("text", "label"), zip(*ROWS, strict=True), strict=True)), stream=False),
    ],
    ids=lambda _: "",
)
def test_a_table_reads_the_same_however_it_is_saved(write, content):
    assert pairs(write(content, "examples")) == ROWS


def test_parquet_reads_too(tmp_path):
    parquet.write_table(pyarrow.table({"sentence": ["good"], "label": [1]}), tmp_path / "part")
    assert pairs(tmp_path / "part") == [("good", "1")]


@given(st.lists(st.text('ab ",;\n\t', min_size=1).filter(str.strip), min_size=1, max_size=5))
def test_whatever_a_csv_writer_wrote_comes_back(texts):
    rows = [(text, "x") for text in texts]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "file.csv").write_text(as_csv(rows, lineterminator="\n"))
        assert pairs(Path(folder, "file.csv"), quotes=True) == rows


@given(st.lists(st.text('ab ",', min_size=1).map(lambda text: f'{text}"a'), min_size=1, max_size=5))
def test_quotes_in_a_tsv_never_join_rows(texts):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "file.tsv").write_text("".join(f"x\t{text}\n" for text in texts))
        assert pairs(Path(folder, "file.tsv"), columns=["label", "text"]) == [(text, "x") for text in texts]


def test_another_encoding_is_found_or_stated(write):
    path = write("Dat O\nBelgië B-LOC\n".encode("latin-1"), "ned.train")
    assert pairs(path, "tagging") == [("Dat", "België", ["O", "B-LOC"])]
    assert pairs(write("Łódź B-LOC".encode("cp1250")), "tagging", encoding="cp1250") == [("Łódź", ["B-LOC"])]
    with pytest.raises(InputError, match=r"ned.train, line 2: .*`encoding`"):
        pairs(path, "tagging", encoding="utf-8")


@pytest.mark.parametrize("title", ["Survey export, March\n", "Label\n", "Report;;\nBy,Ann\n,\n", '"Two\nlines",\n'])
@pytest.mark.parametrize("keys", [{}, {"text": "text", "label": "label"}, {"columns": ["text", "label"]}])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_title_rows_are_neither_header_nor_examples(write, title, keys, delimiter):
    assert pairs(write(title + as_csv(ROWS, delimiter=delimiter), "file.csv"), **keys) == ROWS


def test_a_title_above_a_table_with_no_header(write):
    keys = {"columns": ["text", "label"]}
    assert pairs(write("Survey export, March\n" + TSV.partition("\n")[2]), **keys) == ROWS
    train = write("Survey export, March\nreview,stars\n" + "good,1\nbad,0\n" * 20)
    with pytest.raises(InputError, match="line 1: only this first row has the label 'March'"):
        dataset("classification", train=train, test=train, **keys)


def test_a_value_is_not_taken_for_the_header(write):
    path = write("1\tgood\n0\ttext\n1\tfine\n")
    assert pairs(path, columns=["label", "text"], text="text") == [("good", "1"), ("text", "0"), ("fine", "1")]


def test_a_saved_data_set_is_read_one_split_at_a_time(tmp_path):
    split = {"data-00000-of-00001.arrow": arrow({"text": ["good"], "label": [1]}), "state.json": b"{}"}
    files = {f"{name}/{file}": data for name in ("train", "test") for file, data in split.items()}
    write_files(tmp_path, files | {"train/README.md": b"About", "dataset_dict.json": b"{}"})
    assert pairs(tmp_path / "train") == pairs(tmp_path / "test") == [("good", "1")]
    with pytest.raises(InputError, match="holds several splits"):
        pairs(tmp_path)


def test_hashtags_are_words_and_docstart_is_none(write):
    path = write("-DOCSTART- -X- O\n\n#fun X O\n# X O\n \nEU X B-ORG")
    assert pairs(path, "tagging") == [("#fun", "#", ["O", "O"]), ("EU", ["B-ORG"])]


@pytest.mark.parametrize(
    ("kind", "entry", "keys", "expected"),
    [
        (
            "multiple_choice",
            {"article": "Tea.", "questions": ["What?"], "options": [["milk", "tea"]], "answers": ["B"]},
            {},
            ("Tea.", "What?", 1),
        ),
        (
            "multiple_choice",
            {"q": {"stem": "Hot?"}, "list": [{"word": "ice"}, {"word": "tea"}], "right": "tea"},
            {"text": "q.stem", "options": "list.word", "label": "right"},
            ("Hot?", 1),
        ),
        ("classification", {"question": "Who?", "sentence": "Ada.", "label": True}, {}, ("Who?", "Ada.", "true")),
        ("classification", {"question1": "a", "question2": "b", "is_duplicate": 0}, {}, ("a", "b", "0")),
        ("perplexity", {"source": "wiki", "text": "a b"}, {}, ("a b", None)),
        ("classification", {"source": "wiki", "text": "a", "mood": "x"}, {"label": "mood"}, ("a", "x")),
        ("classification", {"sentence1": "a", "sentence2": "b", "score": 2.5, "label": 1}, {}, ("a", "b", "1")),
        ("regression", {"sentence1": "a", "sentence2": "b", "score": 2.5, "label": 1}, {}, ("a", "b", 2.5)),
        ("regression", {"text": "a", "score": "2,5"}, {}, ("a", 2.5)),
        ("tagging", {"tokens": ["EU"], "ner_tags": [3]}, {}, ("EU", ["3"])),
        ("relation", {"sent": "Ada ran", "start": 0, "end": 3, "labels": ["person"]}, {}, ("Ada ran", ["person"])),
        (
            "relation",
            {"token": ["A", "b"], "subj_start": 0, "subj_end": 0, "obj_start": 1, "obj_end": 1, "relation": "r"},
            {},
            ("A b", "r"),
        ),
        (
            "question_answering",
            {"question": "Who?", "context": "Ada.", "answers": {"text": ["Ada"], "answer_start": [0.0]}},
            {},
            ("Who?", "Ada.", ["Ada"]),
        ),
        ("prompt", {"a": "{b}", "label": "x"}, {"template": "{{{a}}} ="}, ("{{b}} =", ["x"])),
    ],
)
def test_other_layouts(write, kind, entry, keys, expected):
    assert pairs(write(json.dumps(entry), "file.jsonl"), kind, **keys) == [expected]


@pytest.mark.parametrize(
    ("kind", "content", "keys", "message"),
    [
        ("classification", TSV, {"text": "txet"}, "line 1: there is no column 'txet'; did you mean 'text'"),
        ("classification", TSV, {"label": "class"}, "line 2: there is no column 'class'"),
        ("classification", "gj04\t1\t\tA cat.\ngj04\t0\t*\tCat a.\n", {}, "no header, give its `format`"),
        ("classification", TSV + "one\ttab\ttoo many\n", {}, "line 5: the row has 3 cells"),
        ("classification", TSV + "short\n", {}, "line 5: the row has 1 cells"),
        ("classification", TSV + "unlabelled\t\n", {}, "line 5: the label is empty"),
        ("classification", 'label,text\n1,fine\n0,"open\n1,more\n', {}, "line 3: a quote opens a cell"),
        ("classification", 'label,text\n0,"open\n1,more\n1,shut"\n', {}, "line 2: a quote joins this line to line 4"),
        ("classification", 'id,text,label\nab,"open,0\n\ncd,5",0\n', {}, "line 2: a quote joins this line to line 4"),
        ("classification", 'text,label\n"open,0\nshut",1\n', {}, "line 2: a quote joins this line to line 3"),
        ("classification", '{"text": "a", "label": 1}\n\n{"text": "b"}\n', {}, "line 3: there is no column 'label'"),
        ("classification", '{"text": "a", "label": 1}\n{"text": \n', {}, "line 2: it is not valid JSON"),
        ("classification", '{"text": "\\ud83d", "label": 1}', {}, "line 1: 'text' holds half of a character"),
        ("classification", "text\tlabel\n", {}, "has no examples"),
        ("classification", gzip.compress(TSV.encode())[:-12], {}, "is damaged"),
        ("classification", zipped({"a.tsv": TSV.encode()})[:-30], {}, "cut off"),
        ("classification", tarred({"a.tsv": TSV.encode(), "b.tsv": TSV.encode()})[:1024], {}, "cut off"),
        ("regression", "text\tlabel\na\t1,234\n", {}, "line 2: the label '1,234' is no number"),
        ("regression", "text\tlabel\na\tnan\n", {}, "line 2: the label 'nan' is no number"),
        ("multiple_choice", '{"text": "a", "options": ["x", "y"], "label": 2}', {}, "line 1: the label '2' is no"),
        ("tagging", "a N O\nb O\n", {}, "line 2: the line has 2 columns"),
        ("tagging", "1\ta" + "\t_" * 8 + "\n3\tb" + "\t_" * 8, {}, "line 2: word 2 should come here"),
        ("relation", '{"text": "a b a", "head": "a", "tail": "b", "label": 1}', {}, "'a' is in the text 2 times"),
        (
            "question_answering",
            squad(answers=[{"text": "Ada", "answer_start": 6}]),
            {},
            r"line 8 \(question q7\): the answer 'Ada' is not at offset 6, where the passage has ' Ad'",
        ),
        ("question_answering", squad(is_impossible=True), {}, "marked as impossible"),
        ("question_answering", squad().replace("qas", "qa"), {}, "looks like SQuAD, but lacks 'qas'"),
        ("prompt", TSV, {"template": "{texts}:"}, "line 2: there is no column 'texts'"),
        ("prompt", TSV, {"choices": {"pos": "good", "neg": "bad"}}, "line 3: the label 'None' is not among"),
    ],
    ids=lambda _: "",
)
def test_a_fault_names_its_file_and_line(write, kind, content, keys, message):
    with pytest.raises(InputError, match=rf"my-file.*{message}") as caught:
        pairs(write(content, "my-file"), kind, **keys)
    assert caught.value.key == "task.test"


def test_a_label_only_in_the_test_file_is_refused_even_beyond_the_limit(write):
    train, test = write("a O\nb B-PER\n", "train"), write("a O\n\nb O\nc B-LOC\n", "test")
    with pytest.raises(InputError, match="test, line 4: the label 'B-LOC' is not among those of the training file"):
        dataset("tagging", train=train, test=test, limit=1)


def test_one_label_in_several_spellings_is_one_class(write):
    train = write("text,label\na,GOOD\nb,good\nc,good\nd,Bad\ne,bad.\nf,m\ng,M\n", "train")
    test = write("text,label\nh,Good\ni,ｂａｄ\n", "test")
    read = dataset("classification", train=train, test=test)
    assert (read.labels, [one.label for one in read.tests[""]]) == (["Bad", "M", "good", "m"], ["good", "Bad"])
    apart = dataset("classification", train=train, test=train, label_names={"good": "good", "GOOD": "GOOD"})
    assert {"good", "GOOD"} < set(apart.labels)
    tags = pairs(write("a B-PER\nb B-PER\nc B-per\n\nd Vmis\ne VMIS\n"), "tagging")
    assert [row[-1] for row in tags] == [["B-PER"] * 3, ["Vmis", "VMIS"]]


def test_a_header_does_not_become_a_class(write):
    train = write("review\tstars\n" + "good\t1\nbad\t0\n" * 10)
    with pytest.raises(InputError, match="line 1: only this first row has the label 'stars'"):
        dataset("classification", train=train, test=train, columns=["text", "label"])


def test_nothing_is_chosen_on_the_test_file(write):
    with pytest.raises(InputError, match="has the same examples as `test`"):
        dataset("classification", train=write(TSV), dev=write(TSV, "copy.tsv"), test=write(TSV))


def test_aligned_files_must_be_of_one_length_and_keep_their_blank_lines(write):
    split = {"path": write("een\n\ndrie\n", "nl"), "references": write("one\ntwo\nthree\n", "en")}
    assert pairs(split, "prompt", template="{text} =")[2] == ("drie =", ["three"])
    with pytest.raises(InputError, match="nl, line 3: it has no partner"):
        pairs(split | {"references": write("one\ntwo\n", "en")}, "prompt")


def test_a_file_that_unpacks_past_the_limit_is_refused(write, monkeypatch):
    monkeypatch.setattr(readers, "MOST_BYTES", 10_000)
    with pytest.raises(InputError, match="holds more than"):
        pairs(write(gzip.compress(TSV.encode() * 1000)))


@pytest.mark.parametrize(
    ("own", "outputs", "expected"),
    [
        (["neutral", "ENTAILMENT"], ["entailment", "neutral"], {"ENTAILMENT": "entailment", "neutral": "neutral"}),
        (["0", "1"], ["NEGATIVE", "POSITIVE"], {"0": "NEGATIVE", "1": "POSITIVE"}),
        (["1", "2"], ["2", "1", "0"], {"1": "1", "2": "2"}),
        (["1", "-1"], ["NEGATIVE", "POSITIVE"], "line 2: the label '1' is not among those of the model"),
        (["0", "2"], ["NEGATIVE", "POSITIVE"], "line 3: the label '2' is not among those of the model"),
        (["No", "no"], ["yes", "no"], "line 3: .* would all be the model's 'no'"),
    ],
)
def test_labels_match_a_model_by_name_or_else_by_index(write, own, outputs, expected):
    path = write("text\tlabel\n" + "".join(f"a\t{label}\n" for label in own))
    examples = dataset("classification", test=path).tests[""]
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            match_with_model(examples, outputs)
    else:
        assert match_with_model(examples, outputs) == expected


def test_a_sentence_is_whole_with_the_line_ends_of_pythons_csv_on_windows(write):
    assert pairs(write("a O\r\r\nb O\r\r\n\r\r\nc O"), "tagging") == [("a", "b", ["O", "O"]), ("c", ["O"])]


def test_a_table_can_give_a_mention_as_a_span(write):
    path = write("text\thead\ttail\trelation\na b a\t[4, 5]\tb\tr\n")
    assert dataset("relation", test=path).tests[""][0].spans == [(4, 5), (2, 3)]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["2", "5"], [0, 2]),
        (["2", "0"], [2, 0]),
        (["2", "2"], "line 1: every label may be the option itself or an index from 0"),
        (["5", "A"], "line 2: the label is a letter, and earlier ones are the option itself"),
    ],
)
def test_the_labels_of_choices_are_read_in_one_way_throughout(write, labels, expected):
    path = write("\n".join(json.dumps({"text": "a", "options": ["2", "3", "5"], "label": one}) for one in labels))
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            pairs(path, "multiple_choice")
    else:
        assert [label for _, label in pairs(path, "multiple_choice")] == expected


def test_entity_f1_is_not_lost_in_silence(write):
    slip, clean = write("a O\nb B-PER\n\nc O\nd B_PER\n", "slip"), write("a O\n", "clean")
    with pytest.raises(InputError, match="slip, line 5: the tag 'B_PER' is unlike the others"):
        dataset("tagging", train=slip, test=clean)
    assert dataset("tagging", train=slip, test=clean, label_names={"B_PER": "B-PER"}).labels == ["B-PER", "O"]
    assert len(dataset("tagging", train=slip, test=clean, metrics=["accuracy"]).labels) == 3
    numbered = write('{"tokens": ["a", "EU"], "ner_tags": [0, 3]}', "numbered.jsonl")
    with pytest.raises(InputError, match="line 1: the tags are numbers"):
        dataset("tagging", train=numbered, test=numbered)


def test_a_test_row_cannot_slip_into_training_or_development(write, tmp_path):
    train, test = write(TSV, "train.tsv"), write(TSV, "test.tsv")
    with pytest.raises(InputError, match=r"test\.tsv, line 2: this row is in both `train` and `test`"):
        dataset("classification", train=tmp_path / "*.tsv", test=test)
    with pytest.raises(InputError, match=r"test\.tsv, line 4: this row is in both `dev` and `test`"):
        dataset("classification", train=train, dev=test, test={"path": test, "where": {"label": "neg"}})


def test_the_test_sets_do_not_decide_whether_a_question_may_go_unanswered(write):
    sets = {"old": write(squad(), "old.json"), "new": write(squad(answers=[]), "new.json")}
    assert not dataset("question_answering", train=write(squad(), "train.json"), test=sets).has_unanswerable
    assert dataset("question_answering", test=sets["new"]).has_unanswerable
    with pytest.raises(InputError, match="make them two tasks"):
        dataset("question_answering", test=sets)


@pytest.mark.parametrize("total", [",7.5", "Total,7.5"])
def test_a_spreadsheets_total_is_no_example(write, total):
    rows = "text,score\na fine film,4.5\nit was dull,1\nnot so bad,2\n"
    with pytest.raises(InputError, match="line 5: this row is the total"):
        pairs(write(rows + total, "file.csv"), "regression")
    assert pairs(write(rows + "the very best of all,7.5", "file.csv"), "regression")[-1][1] == 7.5


def test_an_empty_column_of_text_is_refused_and_one_empty_text_is_not(write):
    with pytest.raises(InputError, match="has no text in any of its examples"):
        pairs(write("id,text,label\n1,,pos\n2,,neg\n", "file.csv"))
    assert pairs(write("id,text,label\n1,,pos\n2,dull,neg\n", "file.csv")) == [("", "pos"), ("dull", "neg")]
