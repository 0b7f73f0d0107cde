"""Experiments that test the claims made for batch norm. Run `python -m experiments --help`."""
