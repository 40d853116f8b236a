"""The `knowledge` section: a graph, for ERNIE and KagNet."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from orchestrator.config.corpus import Files
from orchestrator.config.section import Section

Count = Annotated[int, Field(ge=1)]


class KnowledgeConfig(Section):
    triples: Files = []
    """Text files with a head, a relation and a tail on each line, parted by tabs."""
    aliases: Files = []
    """Text files with a name and its entity on each line, parted by a tab, or FewRel's files. With none, an entity's
    own spelling is its name.
    """
    anchors: Files = []
    """Wikipedia dumps. The text of a link becomes a name of the entity whose name is the title that it leads to."""
    dimensions: Annotated[int, Field(ge=4, multiple_of=4)] = 100
    """The size of TransE's vectors."""
    epochs: Count = 30
    """TransE's passes over the triples."""
    shuffle: bool = False
    """Deals the triples' tails out at random: the control that shows whether the graph's facts matter."""
