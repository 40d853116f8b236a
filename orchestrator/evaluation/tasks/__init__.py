"""The task kinds. Their modules are imported with the config, so they import torch only inside methods."""
