"""From markup to main text."""

EXTRACTORS = {
    "fast": "orchestrator.corpus.sources.markup.fast:extract",
    "precise": "orchestrator.corpus.sources.markup.precise:extract",
    "wikitext": "orchestrator.corpus.sources.markup.wikitext:extract",
}
"""Functions from a page to its text, which may raise `Drop`. They are imported only in the sandbox."""
