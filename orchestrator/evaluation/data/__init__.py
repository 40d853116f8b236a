"""Reads a task's files as they are: bytes → records → examples → a data set. It needs no model and no torch."""
