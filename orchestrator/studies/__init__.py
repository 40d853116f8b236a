"""Controlled comparisons: arms that differ in chosen settings, trained on one budget and scored on one evaluation."""
