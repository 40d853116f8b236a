"""The kinds of task. To add one, write a subclass of `Kind`, and name it in `table.py` and `config/evaluate.py`."""
