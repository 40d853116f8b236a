"""A user's architecture: one more of transformers' decoders."""

from orchestrator.plugins import Decoder


class Mistral(Decoder):
    model_class, model_type = "MistralForCausalLM", "mistral"
    dropouts = ("attention_dropout",)
    positions = 4096

    def derived(self, shape, length):
        return {"intermediate_size": 3 * shape.width, "num_key_value_heads": max(1, shape.heads // 4)}
