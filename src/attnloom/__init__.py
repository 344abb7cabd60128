"""Fused, programmable attention."""
