"""Architectures, building and loading their models, and a forward pass without wasted work."""
