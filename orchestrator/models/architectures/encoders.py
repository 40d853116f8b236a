"""BERT and its relatives, which see a whole sequence at once."""

from __future__ import annotations

from dataclasses import replace

from orchestrator.models.architectures.base import Architecture, Keys, SentenceHead, Shape
from orchestrator.tokenization.text import Vocabulary

DROPOUTS = ("hidden_dropout_prob", "attention_probs_dropout_prob")
AFTER_ATTENTION = "encoder.layer.{last}.attention.output"


def _ends(ids: Vocabulary) -> Keys:
    return {"bos_token_id": ids.cls, "eos_token_id": ids.sep}


def _four_times(shape: Shape, length: int) -> Keys:
    return {"intermediate_size": 4 * shape.width}


def _modernbert(shape: Shape, ids: Vocabulary) -> Keys:
    # The published base and large are deep and narrow. Other sizes get BERT's parameter count in their gated layers.
    inner = {(22, 768): 1152, (28, 1024): 2624}.get(shape[:2], 64 * round(shape.width * 8 / 3 / 64))
    return {"intermediate_size": inner, "cls_token_id": ids.cls, "sep_token_id": ids.sep, **_ends(ids)}


def _flaubert(shape: Shape, ids: Vocabulary) -> Keys:
    specials = {"unk_index": ids.unk, "mask_index": ids.mask, "mask_token_id": ids.mask, **_ends(ids)}
    return {"embed_init_std": shape.width**-0.5, **specials}


_ROBERTA = Architecture(
    model_class="RobertaForMaskedLM",
    model_type="roberta",
    # As in the released models, which differ from the class's defaults.
    settings=lambda shape, ids: {"type_vocab_size": 1, "layer_norm_eps": 1e-5, **_ends(ids)},
    dependent=_four_times,
    dropouts=DROPOUTS,
    positions=514,
    head=("lm_head",),
    pointwise_from=AFTER_ATTENTION,
    counts_from_padding=True,
)

ENCODERS = {
    "bert": Architecture(
        model_class="BertForMaskedLM",
        model_type="bert",
        settings=lambda shape, ids: {"intermediate_size": 4 * shape.width},
        dropouts=DROPOUTS,
        positions=512,
        head=("cls.predictions",),
        pointwise_from=AFTER_ATTENTION,
        sentence_head=SentenceHead("BertForPreTraining", "cls.seq_relationship"),
    ),
    "roberta": _ROBERTA,
    "camembert": replace(_ROBERTA, model_class="CamembertForMaskedLM", model_type="camembert"),
    "xlm-roberta": replace(_ROBERTA, model_class="XLMRobertaForMaskedLM", model_type="xlm-roberta"),
    "albert": Architecture(
        model_class="AlbertForMaskedLM",
        model_type="albert",
        # The same function as its `gelu_new`, in one kernel where that takes eight.
        settings=lambda shape, ids: {"hidden_act": "gelu_pytorch_tanh", **_ends(ids)},
        dependent=_four_times,
        dropouts=(*DROPOUTS, "classifier_dropout_prob"),
        positions=512,
        head=("predictions",),
        sentence_head=SentenceHead("AlbertForPreTraining", "sop_classifier"),
        shared_layers="encoder.albert_layer_groups",
    ),
    "flaubert": Architecture(
        model_class="FlaubertWithLMHeadModel",
        model_type="flaubert",
        settings=_flaubert,
        dropouts=("dropout", "attention_dropout"),
        positions=512,
        head=("pred_layer.proj",),
        sizes={"small": Shape(6, 512, 8)},
    ),
    "modernbert": Architecture(
        model_class="ModernBertForMaskedLM",
        model_type="modernbert",
        settings=_modernbert,
        dropouts=("attention_dropout", "embedding_dropout", "mlp_dropout"),
        positions=8192,
        head=("head", "decoder"),
        sizes={"base": Shape(22, 768, 12), "large": Shape(28, 1024, 16)},
    ),
}
