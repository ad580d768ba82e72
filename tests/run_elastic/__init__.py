"""Elastic jobs under `tfwire run`."""
