"""Reading and writing files, on a local disk or at any fsspec URL. No other package knows which it is."""
