"""Turns a config into steps, names each by its fingerprint, and builds those that the store lacks."""
