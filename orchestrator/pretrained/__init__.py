"""Brings a model from the Hugging Face hub, a folder or another run into the store, as a flat folder."""
