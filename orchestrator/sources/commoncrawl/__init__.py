"""Copies the wanted pages of Common Crawl into the store."""
