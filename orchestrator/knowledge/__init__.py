"""A knowledge graph: its TransE vectors, the mentions of its entities in token ids, and the paths between them."""
