"""The `export` stage: the last checkpoint as a folder that transformers loads, checked against what was trained."""
