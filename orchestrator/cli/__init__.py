"""The `orchestrator` command. Heavy imports wait until a command needs them, so that `--help` answers at once."""
