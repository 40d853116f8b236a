"""The table of architectures. Adding one takes an entry, and its name in `config/model.py` and `compatibility.py`."""

from orchestrator.models.architectures.base import Architecture
from orchestrator.models.architectures.decoders import DECODERS
from orchestrator.models.architectures.encoders import ENCODERS
from orchestrator.models.architectures.others import OTHERS

ARCHITECTURES: dict[str, Architecture] = ENCODERS | DECODERS | OTHERS
