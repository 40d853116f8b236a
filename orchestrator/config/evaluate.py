"""The `evaluate` section."""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, WrapValidator, model_validator

from orchestrator.config.section import How, Location, Pretrained, Section
from orchestrator.config.training import Count, Share
from orchestrator.errors import did_you_mean

FormatName = Literal[
    "csv", "tsv", "jsonl", "json", "parquet", "arrow", "text", "lines", "conll", "conllu",
    "cola", "sst2", "mrpc", "qqp", "stsb", "mnli", "xnli", "qnli", "rte", "sick", "triples",
    "swag", "codah", "race", "commonsenseqa", "squad", "fewrel", "tacred", "openentity",
    "lambada", "coqa", "scitldr", "cnndm",
]  # fmt: skip


class Split(Section):
    path: Location
    """A file, a folder, a glob or a URL. It may be compressed or an archive.
     `train: FILE` is short for `train: {path: FILE}`."""
    references: Annotated[Location | None, How] = None
    """A file whose lines belong to those of `path`, such as translations. They become the column `reference`."""
    where: dict[str, str] = {}
    """Takes only the rows that have these values in these columns."""
    format: FormatName | None = None
    """By default, the task's."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


def _one_or_several(value: Any, handler: Any) -> Split | dict[str, Split]:
    if isinstance(value, dict) and value and not value.keys() & Split.model_fields.keys():
        return {check_name(str(name)): split for name, split in _validate(dict[Any, Split], value).items()}
    return Split.model_validate(value)


def _mapping_or_file(value: Any, handler: Any) -> dict[str, str] | Split:
    if isinstance(value, str | Split) or (isinstance(value, dict) and "path" in value):
        return Split.model_validate(value)
    return _validate(dict[str, str], spelt(value))


def _validate(annotation: Any, value: Any) -> Any:
    return TypeAdapter(annotation).validate_python(value)


def spelt(mapping: Any) -> Any:
    """Labels as the file spells them, where YAML has read a number or a boolean."""

    def text(value: Any) -> Any:
        if isinstance(value, bool):
            return str(value).lower()
        return str(getattr(value, "text", value)) if isinstance(value, int | float) else value

    return {text(key): text(value) for key, value in mapping.items()} if isinstance(mapping, dict) else mapping


def check_name(name: str) -> str:
    if not 0 < len(name) <= 60 or not all(character.isalnum() or character in "-_" for character in name):
        raise ValueError(f"{name!r:.70} names a file: it needs 1 to 60 letters, digits, '-' or '_'")
    return name


def _check_encoding(name: str | None) -> str | None:
    try:
        "a".encode(name or "utf-8")
        return name and codecs.lookup(name).name
    except LookupError:
        raise ValueError(f"{name!r:.60} is no known encoding, such as utf-8 or iso-8859-1") from None


Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str | int) else value)]


class TaskFiles(Section):
    train: Split | None = None
    """The examples to fine-tune on, or to draw `shots` from. Without it, the model is scored as it is."""
    dev: Split | None = None
    """The examples on which the epoch and any threshold are chosen. By default, they are held out of `train`."""
    test: Annotated[Split | dict[str, Split], WrapValidator(_one_or_several)]
    """The examples to score on, or several sets by name: `{de: xquad.de.json, zh: xquad.zh.json}`."""
    limit: Count | None = None
    """Scores only the first so many examples of each test set."""
    train_limit: Count | None = None
    """Trains on a random sample of so many examples, which is the same for every seed and model."""
    dev_share: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """Without `dev`, the share of `train` to hold out when there is something to choose. 0 keeps the last epoch."""
    format: FormatName | None = None
    """A data set's own layout, or a kind of file. By default, it is found from the name and the content."""
    encoding: Annotated[str | None, AfterValidator(_check_encoding)] = None
    """The encoding of files that have no byte-order mark. By default, it is detected."""
    quotes: bool | None = None
    """Whether quotes in a table enclose cells, or are part of the text. By default, it is found from the content."""
    columns: Names = []
    """Names the columns of files that have no header. Repeat `_` for those that are not needed."""
    text: Annotated[Names, Field(max_length=2)] = []
    """The column with the text, or the two of a pair. `a.b` reaches into JSON. By default, the format's."""
    label: str | None = None
    """The column with the right answer. By default, the format's, or `label`."""
    options: Names = []
    """`multiple_choice`, `prompt`: the columns with the options, or one column with a list of them."""
    mentions: Annotated[Names, Field(max_length=2)] = []
    """`relation`: one or two columns, each with a mention's words or its `[start, end]` in characters."""
    label_names: Annotated[dict[str, str] | Split, WrapValidator(_mapping_or_file)] = {}
    """Renames the files' labels, as in `{"-1": NEGATIVE}`. It may also be a JSON file that holds such a mapping."""

    @property
    def tests(self) -> dict[str, Split]:
        """By name. A lone test set has the empty name."""
        return self.test if isinstance(self.test, dict) else {"": self.test}

    @property
    def splits(self) -> dict[str, Split]:
        """Every file that the task reads, by its dotted key."""
        tests = {f"test.{name}".rstrip("."): split for name, split in self.tests.items()}
        given = {"train": self.train, "dev": self.dev, **tests, "label_names": self.label_names}
        return {key: split for key, split in given.items() if isinstance(split, Split)}

    def places(self, prefix: str = "") -> dict[str, str]:
        return {
            place: url for key, split in self.splits.items() for place, url in split.places(f"{prefix}.{key}").items()
        }


Kind = Literal[
    "classification", "regression", "multiple_choice", "question_answering", "tagging", "relation",
    "perplexity", "last_word", "prompt",
]  # fmt: skip
Seeds = Annotated[int, Field(ge=1, le=100)]

_OF_LABELS = ("accuracy", "f1", "macro_f1", "matthews")
METRICS = {
    "classification": _OF_LABELS,
    "regression": ("pearson", "spearman"),
    "multiple_choice": ("accuracy",),
    "question_answering": ("exact_match", "f1"),
    "tagging": ("accuracy", "f1", "precision", "recall"),
    "relation": _OF_LABELS,
    "perplexity": ("accuracy",),
    "last_word": ("accuracy",),
    "prompt": (*_OF_LABELS, "exact_match", "rouge1", "rouge2", "rougeL", "bleu"),
}
"""The rates of each kind, which are all that can enter an average. A task reports those that suit its labels."""
LIKELIHOODS = ("perplexity", "word_perplexity", "bits_per_byte")
LIKELIHOOD_KINDS = ("perplexity", "last_word")
"""These read text with no labels, and report the `LIKELIHOODS` besides their rates."""
TRAINED_KINDS = ("classification", "regression", "multiple_choice", "question_answering", "tagging", "relation")
ONLY_FROZEN = {
    "reformer": "a Reformer trains only on sequences of its one full length",
    "elmo": "ELMo is used through a mix of its layers",
}
"""By architecture, why it cannot be fine-tuned."""


class Distillation(Section):
    teacher: Pretrained
    """The model to learn the task from, as TinyBERT does. It is named as `model.pretrained` is."""
    teacher_epochs: Annotated[int, Field(ge=0)] = 3
    """The teacher is first fine-tuned on the task for so many epochs. 0 is for one that has been already."""
    layer_epochs: Annotated[int, Field(ge=0)] = 10
    """Epochs of learning the teacher's embeddings, states and attention, before `epochs` of its predictions."""
    layer_learning_rate: Annotated[float, Field(gt=0)] = 5e-5
    """The constant rate of those epochs."""
    augment: Annotated[int, Field(ge=0, le=100)] = 0
    """Copies of each example in which a masked model replaces 40% of the words. TinyBERT made 10 to 30."""
    augment_with: Annotated[Pretrained | None, How] = None
    """That masked model. By default, the teacher before its fine-tuning."""


class FineTuning(Section):
    epochs: Count = 3
    """Passes over `train`. The one that scores best on the development split is kept."""
    batch_size: Count = 32
    """Examples in a step."""
    learning_rate: Annotated[float | None, Field(gt=0)] = None
    """The peak rate. By default 3e-5 at width 768 (a decoder 6.25e-5), more if narrower, and 1e-3 if `frozen`."""
    warmup_share: Share = 0.1
    """The share of the steps that warm up. The rate then falls linearly."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    """AdamW's decay, for matrices only."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Each layer learns at this share of the rate of the one above it. ELECTRA used 0.8."""
    language_model_weight: Annotated[float, Field(ge=0)] = 0.5
    """For a decoder, the weight of the language-model loss beside the task's, as in GPT-1."""
    frozen: bool = False
    """Keeps the model as it is, and trains a mix of its layers and a BiLSTM on top, as ELMo did."""
    group_by_length: bool = True
    """Runs each random batch in passes of like length, which saves padding and gives the same gradient."""
    export: bool = True
    """Keeps the fine-tuned model in the store."""
    precision: Annotated[Literal["auto", "fp32", "bf16"], How] = "auto"
    """Of training. `auto` is bf16 where the hardware has instructions for it. Scoring is always in fp32."""


class Prompting(Section):
    template: str | None = None
    """`prompt`: the text before the answer, with `{column}` for a row's values. By default, the format's."""
    choices: Annotated[dict[str, str], BeforeValidator(spelt)] = {}
    """`prompt`: the words that stand for each label. With neither this nor `options`, the answer is generated."""
    shots: Annotated[int, Field(ge=0)] = 0
    """`prompt`: solved examples to put first, drawn from `train` afresh for each test example."""
    separator: str = "\n\n"
    """`prompt`: what follows each solved example."""
    normalize: Literal["none", "tokens", "unconditional"] = "tokens"
    """`prompt`: an option's likelihood is taken whole, per token, or over that after `Answer:` alone."""
    max_new_tokens: Count = 100
    """`prompt`: the most tokens to generate."""
    stop: Names = ["\n"]
    """`prompt`: generated text ends before the first of these."""
    top_k: Count = 1
    """`prompt`: samples among this many tokens. GPT-2 used 2 for summaries."""
    sentences: Count | None = None
    """`prompt`: keeps this many generated sentences. GPT-2 kept 3 of a summary and 1 of a translation."""


class TaskConfig(Prompting, FineTuning, TaskFiles):
    kind: Kind
    """What the model is asked to do."""
    metrics: Names = []
    """The mean of these chooses the epoch and enters the average. By default, the data set's usual ones."""
    seeds: Annotated[Seeds | None, How] = None
    """By default, `evaluate.seeds`."""
    max_length: Annotated[int | None, Field(ge=16)] = None
    """Tokens in an input. By default 128; 384 for answers, 512 for tags, and the model's most where nothing trains."""
    stride: Annotated[int, Field(ge=0)] = 128
    """`question_answering`, `perplexity`: the tokens that a window shares with the one before, up to half of it."""
    max_answer_length: Count = 30
    """`question_answering`: the most tokens in an answer."""
    symmetric: bool | None = None
    """Learns a pair in both orders, as a decoder does by default for similarity. With no `train`, adds their scores."""
    positive: str | None = None
    """The label that `f1` is about. By default, `1` or `true` of two labels. Otherwise `f1` is the mean over labels."""
    negative: str | None = None
    """A label that means "none of these". `f1` is then pooled over all the others, as for TACRED."""
    prefix: str = ""
    """For an encoder-decoder, the words before each input, such as `sst2`."""
    distillation: Distillation | None = None
    """`classification`, `regression`: learns from a teacher. The baseline is fine-tuned without it."""
    micro_batch_size: Annotated[Count, How] = 32
    """The most examples in one pass, in training and in scoring. Lower it when memory runs out."""

    @property
    def trains(self) -> bool:
        return self.train is not None and self.kind in TRAINED_KINDS

    @property
    def is_random(self) -> bool:
        return self.trains or self.shots > 0 or self.top_k > 1

    def places(self, prefix: str = "") -> dict[str, str]:
        return super().places(prefix) | (
            self.distillation.places(f"{prefix}.distillation") if self.distillation else {}
        )

    def conflicts(self) -> Iterator[tuple[str, str]]:
        for key, kinds in _ONLY_FOR.items():
            if self.kind not in kinds and getattr(self, key) != TaskConfig.model_fields[key].default:
                yield key, f"is not for a {self.kind} task, only for {', '.join(kinds)}"
        for metric in self.metrics:
            if metric not in METRICS[self.kind]:
                yield "metrics", f"{self.kind} has no rate '{metric}'; {did_you_mean(metric, METRICS[self.kind])}"
        if self.shots and not self.train:
            yield "shots", "needs `train`, to draw them from"
        if self.choices and self.options:
            yield "choices", "cannot be set together with `options`"
        if self.positive and self.negative:
            yield "negative", "cannot be set together with `positive`"
        if self.distillation and (self.frozen or not self.train):
            yield "distillation", "needs `train`, and a model that is not `frozen`"
        if self.frozen and not self.train:
            yield "frozen", "needs `train`, for the network on top to learn from"


_ONLY_FOR: dict[str, tuple[str, ...]] = {
    **dict.fromkeys([*FineTuning.model_fields, "dev", "dev_share"], TRAINED_KINDS),
    **dict.fromkeys(Prompting.model_fields, ("prompt",)),
    **dict.fromkeys(["train", "train_limit"], (*TRAINED_KINDS, "prompt")),
    **dict.fromkeys(["positive", "negative"], ("classification", "relation", "prompt")),
    "options": ("multiple_choice", "prompt"),
    "mentions": ("relation",),
    "stride": ("question_answering", "perplexity"),
    "max_answer_length": ("question_answering",),
    **dict.fromkeys(["symmetric", "distillation"], ("classification", "regression")),
    "prefix": ("classification", "regression", "multiple_choice", "question_answering"),
}


class EvaluateConfig(Section):
    tasks: dict[Annotated[str, AfterValidator(check_name)], TaskConfig] = {}
    """The tasks, by names of your choice."""
    baseline: Annotated[Pretrained | None, How] = None
    """Another model that gets the same tasks, to compare with. It is named as `model.pretrained` is."""
    seeds: Seeds = 1
    """Runs of each task that involves chance, with the seeds from `seed` up. The score is their mean."""
