"""The objectives that `objective.kind` names. They are imported with the config, so torch is imported late."""
