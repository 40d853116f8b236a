"""Runs functions on Ray: a pool of actors for data, and Ray Train for ranks."""
