"""Covers with the signatures of the packages that tfwire succeeds."""
