"""The run's YAML file: its schema, and reading it with `extends`, overrides and errors that name their line."""
