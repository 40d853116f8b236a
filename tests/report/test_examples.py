import pytest
import transformers

from orchestrator import registry
from orchestrator.report.examples import try_out
from tests.tokenization.helpers import learnt

TEXT = "Het grootste deel van de bevolking woont in het westen."


@pytest.mark.parametrize("kind", registry.names("tokenizer"))
def test_a_whole_word_is_masked_in_the_text_as_it_was_written(kind, tmp_path):
    for name, content in learnt(kind).items():
        (tmp_path / name).write_bytes(content)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=900, **shape))
    (example,) = try_out(model, tokenizer, [{"text": TEXT}])
    assert example["text"].replace("[MASK]", example["answer"]) == TEXT
    assert "[MASK]" in example["text"].split()
    assert len(example["guesses"]) == 3
    assert all(example["guesses"])
