"""`orchestrator preview`: cleans a sample of the sources in this process, and works out the whole from it."""
