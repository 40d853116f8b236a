"""Turns the raw text of the sources into a corpus: language, filters and deduplication."""
