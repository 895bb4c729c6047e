"""Frozen pretrained speech encoders, their pooled embeddings, and the linear probe."""
