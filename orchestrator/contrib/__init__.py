"""Published models that transformers has no class for. They import nothing of ours but `orchestrator.plugins`."""
