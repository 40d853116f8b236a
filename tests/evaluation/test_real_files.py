"""Every published data set reads in its own form, with as many examples as its makers count."""

from collections import Counter
from pathlib import Path

import pytest

from tests.evaluation.helpers import dataset, task_file

SICK_NL = "sick-nl/SICK_NL.txt.gz"
COUNTS = [
    ("classification", {}, {"sst2/train.tsv.gz": 67349, "sst2/dev.tsv.gz": 872}),
    ("classification", {"format": "cola"}, {"cola/train.tsv.gz": 8551, "cola/dev.tsv.gz": 1043}),
    ("classification", {}, {"mrpc/msr_paraphrase_train.txt.gz": 4076, "mrpc/msr_paraphrase_test.txt.gz": 1725}),
    ("classification", {}, {"mnli-sample/train.tsv.gz": 240, "mnli-sample/dev_matched.tsv.gz": 240}),
    ("classification", {}, {"rte/train.tsv.gz": 2490, "rte/dev.tsv.gz": 277}),
    ("classification", {}, {"sick/SICK_train.txt.gz": 4500, "sick/SICK_trial.txt.gz": 500, SICK_NL: 9840}),
    (
        "classification",
        {"columns": ["label", "text"]},
        {"nl-book-reviews/train.csv.gz": 2387, "nl-book-reviews/test.csv.gz": 600},
    ),
    (
        "classification",
        {"format": "triples"},
        {
            "conceptnet/train.txt.gz": 100_000,
            "conceptnet/valid.txt.gz": 1200,
            "conceptnet/test.txt.gz": 1200,
            "fewrel/wikidata-triples.tsv.gz": 62621,
        },
    ),
    ("regression", {}, {"sick/SICK_test_annotated.txt.gz": 4927, "stsb/train.tsv.gz": 5749}),
    ("regression", {"format": "stsb"}, {"stsb/dev.tsv.gz": 1500, "stsb/sts-test.tsv.gz": 1379}),
    (
        "multiple_choice",
        {"format": "codah"},
        {"codah/train.tsv.gz": 1665, "codah/dev.tsv.gz": 556, "codah/test.tsv.gz": 555},
    ),
    (
        "multiple_choice",
        {},
        {
            "codah/train.swag-columns.csv.gz": 1665,
            "codah/dev.swag-columns.csv.gz": 556,
            "codah/test.swag-columns.csv.gz": 555,
            "swag/sample.csv.gz": 11,
            "commonsenseqa/train_rand_split.jsonl.gz": 9741,
            "commonsenseqa/dev_rand_split.jsonl.gz": 1221,
        },
    ),
    (
        "question_answering",
        {},
        {
            "squad1/train-squadshifts-new-wiki.json.gz": 7938,
            "squad1/dev-xquad.en.json.gz": 1190,
            "squad2/train.json.gz": 4806,
            "squad2/dev.json.gz": 1272,
            **{f"xquad/xquad.{language}.json.gz": 1190 for language in ("ar", "de", "hi", "th", "tr", "zh")},
        },
    ),
    (
        "tagging",
        {},
        {
            "conll2002-nl/ned.train.gz": 15806,
            "conll2002-nl/ned.testa.gz": 2895,
            "conll2002-nl/ned.testb.gz": 5195,
            "ncbi-disease/train.tsv.gz": 5424,
            "ncbi-disease/devel.tsv.gz": 923,
            "ncbi-disease/test.tsv.gz": 940,
            "wnut17/wnut17train.conll.gz": 3394,
            "wnut17/emerging.dev.conll.gz": 1009,
            "wnut17/emerging.test.annotated.gz": 1287,
            "ud-en-ewt/en_ewt-ud-train.conllu.gz": 10005,
            "ud-en-ewt/en_ewt-ud-dev.conllu.gz": 2001,
            "ud-en-ewt/en_ewt-ud-test.conllu.gz": 2077,
            "ud-nl-alpino/train-from-lassysmall.conllu.gz": 3303,
            "ud-nl-alpino/nl_alpino-ud-dev.conllu.gz": 718,
            "ud-nl-alpino/nl_alpino-ud-test.conllu.gz": 596,
        },
    ),
    ("relation", {}, {"fewrel/train.json.gz": 8951, "fewrel/dev.json.gz": 2249}),
    ("last_word", {}, {"lambada/lambada_test.jsonl.gz": 5153}),
    (
        "prompt",
        {},
        {
            "coqa-sample/coqa-train-v1.0.json.gz": 20,
            "coqa-sample/coqa-dev-v1.0.json.gz": 12,
            "scitldr/train.jsonl.gz": 1992,
            "scitldr/dev.jsonl.gz": 619,
            "scitldr/test.jsonl.gz": 618,
            "cnndm-sample/stories.tar.gz": 20,
        },
    ),
]
READ_BELOW = {"cnndm-sample/test.src.txt.gz", "cnndm-sample/test.ref.txt.gz", "fewrel/pid2name.json.gz"}


def examples(kind, name, **keys):
    return dataset(kind, test=task_file(name), **keys).tests[""]


@pytest.mark.parametrize(
    ("kind", "keys", "name", "count"),
    [pytest.param(kind, keys, name, count, id=name) for kind, keys, files in COUNTS for name, count in files.items()],
)
@pytest.mark.slow
def test_no_example_is_lost_or_merged(kind, keys, name, count):
    assert len(examples(kind, name, **keys)) == count


def test_every_file_is_read_by_some_test():
    folder = Path(task_file(""))
    present = {str(path.relative_to(folder)) for path in folder.glob("*/*")}
    assert present <= READ_BELOW | {name for _, _, files in COUNTS for name in files}


def test_stray_quotes_stay_in_the_text():
    read = examples("classification", "mrpc/msr_paraphrase_train.txt.gz")
    assert Counter(example.label for example in read) == {"1": 2753, "0": 1323}
    assert any(text.startswith('"') and text.count('"') % 2 for example in read for text in example.texts)


def test_words_are_those_that_the_treebank_and_the_shared_task_count():
    def words(name):
        return sum(len(example.texts) for example in examples("tagging", name))

    assert words("conll2002-nl/ned.testa.gz") == 37_687
    assert words("wnut17/emerging.test.annotated.gz") == 23_394
    split = next(one for one in examples("tagging", "ud-en-ewt/en_ewt-ud-dev.conllu.gz") if "n't" in one.texts)
    assert not any(word.endswith("n't") and word != "n't" for word in split.texts)


def test_another_column_of_conll_can_be_the_tag():
    read = examples("tagging", "conll2002-nl/ned.testa.gz", columns=["word", "pos", "entity"], label="pos")
    assert read[0].label[:3] == ["Pron", "V", "Adj"]


def test_one_file_is_split_by_a_column():
    splits = {name: {"path": task_file(SICK_NL), "where": {"SemEval_set": name.upper()}} for name in ("train", "test")}
    data = dataset("regression", dev=splits["test"] | {"where": {"SemEval_set": "TRIAL"}}, **splits)
    assert len(data.train) + len(data.dev) + len(data.tests[""]) == 9840
    assert (len(data.dev), data.train[0].label) == (495, 4.5)


def test_mentions_are_found_and_relations_named():
    first = examples("relation", "fewrel/dev.json.gz", label_names=task_file("fewrel/pid2name.json.gz"))[0]
    assert [first.texts[0][start:end] for start, end in first.spans] == ["Chain Bridge", "Danube"]
    assert first.label == "crosses"


def test_line_aligned_files_pair_up():
    files = {"path": task_file("cnndm-sample/test.src.txt.gz"), "references": task_file("cnndm-sample/test.ref.txt.gz")}
    read = dataset("prompt", format="cnndm", test=files).tests[""]
    assert len(read) == 100
    assert all(one.texts[0].endswith("\nTL;DR:") and "<t>" not in one.label[0] for one in read)


def test_a_dialogue_grows_turn_by_turn():
    second = examples("prompt", "coqa-sample/coqa-dev-v1.0.json.gz")[1]
    assert second.texts[0].endswith("\n\nQ: What color was Cotton?\nA: white\nQ: Where did she live?\nA:")
    assert len(second.label) == 4


def test_questions_on_one_passage_are_held_out_together():
    data = dataset("question_answering", train=task_file("squad2/train.json.gz"), test=task_file("squad2/dev.json.gz"))
    assert sum(not example.label for example in data.tests[""]) == 655
    assert len(data.dev) >= 480
    assert len(data.train) + len(data.dev) == 4806
    assert not {one.texts[1] for one in data.train} & {one.texts[1] for one in data.dev}
