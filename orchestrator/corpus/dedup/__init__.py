"""Finds and removes copies. `rounds` spreads the work, and each other module is one way to compare text."""
