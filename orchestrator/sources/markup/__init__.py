"""From markup to main text."""

EXTRACTORS = {
    "fast": "orchestrator.sources.markup.fast:extract",
    "precise": "orchestrator.sources.markup.precise:extract",
    "wikitext": "orchestrator.sources.markup.wikitext:extract",
}
"""Functions from a page to its text, which may raise `Drop`. They are imported only in the sandbox."""
