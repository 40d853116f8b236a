"""Our own metrics against the libraries that the field trusts."""

import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer
from scipy import stats
from seqeval import metrics as seqeval
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer

from orchestrator.evaluation import metrics
from orchestrator.evaluation.scores import over_seeds
from orchestrator.evaluation.tasks.question_answering import best_threshold
from tests.evaluation.plain import reference_squad

TAGS = st.sampled_from(["O", *(f"{prefix}-{name}" for prefix in "BIES" for name in ("PER", "creative-work"))])
WORDS = st.sampled_from(["the", "An", "cat", "cats,", "Running", "runs", "U.S.", "1,000", "-", "a-b"])
PHRASES = st.lists(WORDS, max_size=7).map(" ".join)


@given(st.lists(st.lists(st.tuples(TAGS, TAGS), min_size=1, max_size=8), min_size=1, max_size=4))
def test_entity_scores_are_seqevals(sentences):
    right, given = ([[pair[side] for pair in sentence] for sentence in sentences] for side in (0, 1))
    expected = {
        name: getattr(seqeval, f"{name}_score")(right, given, zero_division=0) for name in ("f1", "precision", "recall")
    }
    expected["accuracy"] = seqeval.accuracy_score(right, given)
    assert metrics.of_tags(right, given, of_entities=True) == pytest.approx(expected)


def test_parts_of_speech_are_no_entities():
    assert metrics.are_entity_tags(["O", "I-PER"])
    assert not metrics.are_entity_tags(["INTJ", "NOUN", "O"])


@given(st.lists(PHRASES.map("{} cat".format), max_size=3), PHRASES)
def test_answer_scores_are_squads(answers, given):
    assert metrics.of_answers([answers], [given]) == pytest.approx(reference_squad([answers or [""]], [given]))


ENGLISH = "The miller sold his flour in the town every week, and came home before it was dark."
GERMAN = "Der Müller verkaufte sein Mehl jede Woche in der Stadt und kam vor der Dunkelheit nach Hause."


@given(*[st.lists(WORDS | st.sampled_from(["“cat”", "1914–18", "é", "北京"]), max_size=5).map(" ".join)] * 2)
def test_english_keeps_squads_rules_whatever_it_quotes(answer, given):
    right = [[f"{answer} cat"]]
    assert metrics.of_answers(right, [given], [ENGLISH]) == pytest.approx(reference_squad(right, [given]))


@pytest.mark.parametrize(
    ("right", "given", "exact_match", "f1"),
    [
        ("老师", "学校的老师", 0, 4 / 7),
        ("学校的老师。", "学校的老师", 1, 1),
        ("１９９８年", "1998 年", 1, 1),
        ("「タワー」", "東京タワー", 0, 2 / 4),
        ("ภาษา", "ภาษาไทย", 0, 2 / 3),
        ("पानी।", "पानी", 1, 1),
        ("कुल", "कल", 0, 0),
        ("«الماء»،", "الماء", 1, 1),
        ("an der Elbe", "der Elbe", 0, 4 / 5),
        ("„Mehl“", "mehl", 1, 1),
    ],
)
def test_answers_in_other_languages(right, given, exact_match, f1):
    assert metrics.of_answers([[right]], [given], [GERMAN]) == pytest.approx({"exact_match": exact_match, "f1": f1})


def test_each_example_of_a_mixed_set_has_its_own_language():
    assert metrics.of_answers([["an oak"]] * 2, ["oak"] * 2, [ENGLISH, GERMAN])["exact_match"] == 0.5


@pytest.mark.parametrize("text", ["เด็กๆไปโรงเรียนทุกวันตอนเช้า", "わたしはまいにちがっこうへいきます", "ខ្ញុំទៅសាលារៀនរាល់ថ្ងៃ"])
def test_a_text_without_spaces_that_is_nearly_right_scores_nearly_one(text):
    assert all(0.7 < score < 1 for score in metrics.of_texts([[text * 3]], [text * 2 + text[:-2]]).values())


def test_other_languages_are_not_stemmed_as_english_and_their_punctuation_is_no_part_of_a_word():
    assert metrics.of_texts([["Hauses"]], ["Hause"], [GERMAN])["rouge1"] == 0
    assert metrics.of_texts([["वह रोज़ घर जाता है।"]], ["वह रोज़ घर जाता है ।"])["bleu"] == pytest.approx(1)


def test_coqa_leaves_each_answer_out_in_turn():
    assert metrics.of_answers([["white", "red", "blue", "green"]], ["white"], leave_one_out=True)["f1"] == 0.75


@given(st.lists(st.tuples(PHRASES, PHRASES), min_size=1, max_size=3))
def test_rouge_and_bleu_are_the_libraries_own_on_english(pairs):
    right, given = zip(*pairs, strict=True)
    ours = metrics.of_texts([[text] for text in right], list(given))
    scorer = RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True)
    for name in scorer.rouge_types:
        assert ours[name] == pytest.approx(np.mean([scorer.score(*pair)[name].fmeasure for pair in pairs]))
    assert ours["bleu"] == pytest.approx(sacrebleu.corpus_bleu(given, [right]).score / 100)


@pytest.mark.parametrize("text", ["Привет всем вам , друзья", "今天天气很好", "مرحبا بكم في هذا العالم"])
def test_a_perfect_text_scores_one_in_any_script(text):
    assert list(metrics.of_texts([[text]], [text]).values()) == pytest.approx([1] * 4)


def test_f1_is_about_the_positive_label_or_all_but_the_negative():
    right, given = list("aaabbc"), list("aabbcc")
    assert metrics.of_labels(right, given, positive="a")["f1"] == pytest.approx(0.8)
    assert metrics.of_labels(right, given, negative="a")["f1"] == pytest.approx(4 / 7)
    assert metrics.of_labels(right, given)["f1"] == pytest.approx((0.8 + 0.5 + 2 / 3) / 3)


@given(st.lists(st.tuples(*[st.sets(st.sampled_from("abc")).map(sorted)] * 2), min_size=1, max_size=6))
def test_pooled_f1_of_label_sets_is_scikit_learns(pairs):
    right, given = map(list, zip(*pairs, strict=True))
    tables = (MultiLabelBinarizer(classes=list("abc")).fit_transform(side) for side in (right, given))
    expected = f1_score(*tables, average="micro", zero_division=0)
    assert metrics.of_label_sets(right, given)["f1"] == pytest.approx(expected)


def test_a_constant_guess_correlates_with_nothing():
    assert metrics.of_numbers([1, 2, 3], [2, 2, 2]) == {"pearson": 0, "spearman": 0}


@given(st.lists(st.tuples(st.integers(-3, 3), st.sampled_from([-1, 0, 0.5, 1])), min_size=1, max_size=10))
def test_no_threshold_beats_the_chosen_one(cases):
    def gain(threshold):
        return sum(worth for odds, worth in cases if odds <= threshold)

    assert gain(best_threshold(*zip(*cases, strict=True))) == max(map(gain, range(-4, 4)))


def test_the_interval_is_students():
    values = [0.80, 0.83, 0.79, 0.86]
    expected = stats.ttest_1samp(values, 0).confidence_interval(0.95)
    assert over_seeds(values)["interval"] == pytest.approx(list(expected))
    assert over_seeds([0.5])["interval"] is None


def test_bmes_tags_are_entity_tags():
    tags = ["B-PER", "M-PER", "E-PER", "S-LOC", "O"]
    assert metrics.are_entity_tags(tags)
    assert metrics.entities(tags) == [("PER", 0, 3), ("LOC", 3, 4)]
