"""One module for each filter, with a function `apply(document, settings, context)`.

It yields a `Check` for each of its rules, if it has any, and the first that fails drops the document. It may also
assign to `document.text`, which is never blank when it is called. Names and settings are in `config.filters`.
"""
