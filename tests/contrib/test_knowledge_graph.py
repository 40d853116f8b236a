"""Reading a graph, TransE, finding its names in text, and the paths between them."""

import gzip
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.config.schema import KnowledgeConfig
from orchestrator.contrib.knowledge.build import read_aliases, read_triples, transe
from orchestrator.contrib.knowledge.graph import FILE, MOST_PATHS, KnowledgeGraph, Mentions, PathFinder, hash_of
from orchestrator.corpus.inputs import Input
from orchestrator.errors import InputError
from orchestrator.steps.step import Result
from orchestrator.store.inputs import find_files
from orchestrator.tokenization.encoder import open_encoder
from orchestrator.tokenization.text import Vocabulary
from tests.support.shared import shared_data

TRIPLES = "Zoë\tknows\tQ2\nQ2\tlives in\tSt. Gallen\n"


def given_file(path, content):
    path.write_bytes(content)
    return Input(find_files(str(path))[0], "knowledge.triples")


@pytest.mark.parametrize(
    "content",
    [
        TRIPLES.encode("utf-8-sig"),
        TRIPLES.encode("utf-16"),
        TRIPLES.replace("\n", "\r\n").encode("cp1252"),
        gzip.compress(f"Head\tRelation\tTail\n{TRIPLES}\n\n".encode()),
        TRIPLES.replace("Q2", '"Q2"').replace("\n", "\t \n").encode(),
        "subject\tobject\tpredicate\nZoë\tQ2\tknows\nQ2\tSt. Gallen\tlives in\n".encode(),
        TRIPLES.replace("\t", ",").encode(),
        ("Graph of 3 May\n" + TRIPLES.replace("\t", ";")).encode(),
        ("Export, May, final\n\nid|HEAD|relation|tail\n1|Zoë|knows|Q2\n|||\n2|Q2|lives in|St. Gallen\n").encode(),
    ],
    ids=["bom", "utf-16", "windows", "header", "spreadsheet", "another order", "commas", "title", "more columns"],
)
def test_triples_as_people_save_them(tmp_path, content):
    found = list(read_triples(given_file(tmp_path / "triples.tsv", content)))
    assert found == [("Zoë", "knows", "Q2"), ("Q2", "lives in", "St. Gallen")]


@pytest.mark.parametrize(
    ("read", "content", "message"),
    [
        (read_triples, b"a\tb\tc\n\na,b,c\n", r"bad: line 3: it should be head, relation, tail, not 'a,b,c'"),
        (read_triples, b"a\t\tc\n", "line 1"),
        (read_aliases, b"a\tb\tc\n", "line 1: it should be name, entity"),
        (read_aliases, b'{"P1": [{"tokens": []}]}', "not FewRel's"),
        (read_aliases, b'{"P1":\n[', "line 2: it is not valid JSON"),
    ],
)
def test_a_faulty_file_is_refused_with_its_place(tmp_path, read, content, message):
    with pytest.raises(InputError, match=message):
        list(read(given_file(tmp_path / "bad", content)))


@pytest.mark.slow
def test_transe_ranks_the_true_tail_of_unseen_wikidata_triples_far_above_chance():
    path = shared_data("tasks/fewrel/wikidata-triples.tsv.gz")
    rows = np.array(list(read_triples(Input(find_files(str(path))[0], "")))[:20_000])
    (entities, ends), (relations, kinds) = (
        np.unique(rows[:, ::2], return_inverse=True),
        np.unique(rows[:, 1], return_inverse=True),
    )
    triples = np.random.default_rng(0).permutation(np.stack([ends[:, 0], kinds, ends[:, 1]], 1))
    nodes, moves = transe(triples[200:], len(entities), len(relations), KnowledgeConfig(dimensions=32, epochs=15), 0)
    closeness = (nodes[triples[:200, 0]] + moves[triples[:200, 1]]) @ nodes.T
    better = (closeness > closeness[np.arange(200), triples[:200, 2]][:, None]).mean(1)
    assert np.median(better) < 0.05  # By chance it is 0.5.


@given(st.lists(st.integers(0, 5), min_size=1, max_size=14))
def test_mentions_are_the_names_that_are_whole_words(text):
    names, continues = [(1,), (1, 2), (2, 3, 3), (2, 4), (4,)], np.arange(6) >= 4
    order = np.argsort(hashes := np.array([hash_of(name) for name in names], np.uint64))
    mentions, ids = Mentions(hashes[order], order, continues, np.arange(6) == 0), np.array([text])

    def is_edge(place):
        return place in (0, len(text)) or not continues[text[place]] or text[place - 1] == 0

    expected = {
        (len(name) - 1, place): number + 1
        for (number, name), place in itertools.product(enumerate(names), range(len(text)))
        if tuple(text[place : place + len(name)]) == name and is_edge(place) and is_edge(place + len(name))
    }
    found = mentions.all(ids)[:, 0]
    assert {place: found[place] for place in zip(*found.nonzero(), strict=True)} == expected
    for place, entity in enumerate(mentions.longest(ids)[0]):
        here = [(extra, number) for (extra, start), number in expected.items() if start == place]
        is_covered = any(start < place <= start + extra for extra, start in expected)
        assert entity == (max(here)[1] if here and not is_covered else 0)


@given(st.integers(0, 2**32))
def test_paths_are_the_best_of_all_simple_paths_of_up_to_three_hops(seed):
    generator = np.random.default_rng(seed)
    triples = np.unique(generator.integers(0, [7, 2, 7], (generator.integers(1, 25), 3)), axis=0)
    nodes, moves = generator.normal(size=(7, 4)), generator.normal(size=(2, 4))
    hops = []
    for head, kind, tail in triples[triples[:, 0] != triples[:, 2]]:
        move = nodes[tail] - nodes[head]
        score = (1 + move @ moves[kind] / np.linalg.norm(move) / np.linalg.norm(moves[kind])) / 2
        hops += [(head + 1, kind + 1, tail + 1, score), (tail + 1, kind + 3, head + 1, score)]
    walks, complete = [((1,), 1.0)], {}
    for _ in range(3):
        walks = [
            ((*walk, kind, end), score * weight)
            for walk, score in walks
            for start, kind, end, weight in hops
            if start == walk[-1] != 2 and end not in walk[::2]
        ]
        complete |= {walk: score for walk, score in walks if walk[-1] == 2}
    kept = [
        walk for walk in sorted(complete, key=complete.get, reverse=True) if complete[walk] >= 0.15 or len(complete) < 3
    ]
    paths, scores = PathFinder(triples, nodes, moves).between(1, 2)
    assert [tuple(step for step in path if step) for path in paths.tolist()] == kept[:MOST_PATHS]
    assert scores == pytest.approx([complete[walk] for walk in kept[:MOST_PATHS]])


@pytest.mark.slow
def test_names_come_from_a_table_and_from_wikipedias_links(workshop, tmp_path):
    (tmp_path / "triples").write_text("Q90\tcapital of\tQ142\nQ64\tcapital of\tQ183\n")
    (tmp_path / "names").write_text("Paris\tQ90\nFrance\tQ142\nthe\tQ64\nAtlantis\tQ0\n")
    links = "[[France|the Republic]] [[France#Name|the Republic]] [[Paris|the Republic]] [[paris|Lutetia]] [[File:x|y]]"
    page = f"<page><title>A</title><ns>0</ns><revision><text>{links}</text></revision></page>"
    (tmp_path / "dump").write_text(f"<mediawiki>\n{page}\n</mediawiki>")
    files = f"knowledge={{triples: {tmp_path}/triples, aliases: {tmp_path}/names, anchors: {tmp_path}/dump, epochs: 1}}"
    outcome = workshop.train(files, "objective.kind=entities", "train.steps=2")
    (result,) = (Result.open(str(path)) for path in (workshop.folder / outcome.config.store / "knowledge").iterdir())
    knowledge = KnowledgeGraph.from_bytes(result.files[FILE].read())

    cut = open_encoder(outcome.result("tokenizer").files, Vocabulary(600))
    entities = knowledge.mentions.longest(cut("Paris, once Lutetia, is in the Republic, not in Parisville").ids[None])
    assert [knowledge.names["entities"][number - 1] for number in entities[entities > 0]] == ["Q90", "Q90", "Q142"]
