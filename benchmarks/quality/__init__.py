"""Measures how the reuse of documents at any position changes a model's answers."""
