"""Masks and scores as typed expressions: tracing, lowering, bounds, derivatives and evaluation."""
