"""One module for each filter, with a function `apply(document, settings, context)`.

It returns or yields a `Check` for each of its rules, and the first that fails drops the document. It may also assign
to `document.text`. The names and settings are in `orchestrator.config.filters`.
"""
