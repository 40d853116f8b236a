"""transformers' models as we train them: their sizes, their first weights and a forward pass without wasted work."""
