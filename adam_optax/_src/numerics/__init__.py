"""Arithmetic on single arrays: Adam, casts, random bits and the rounding of weights."""
