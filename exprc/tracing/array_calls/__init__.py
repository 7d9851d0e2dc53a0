"""Turns a call of an array operation into pending work."""
