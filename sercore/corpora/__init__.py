"""Corpora: loading, manifests, validation and speaker-independent splits."""

from sercore.corpora.loading import (
    LAYOUTS,
    Corpus,
    CorpusSpec,
    compute_fingerprint,
    find_corpus,
    is_installed,
    load_corpus,
    read_corpus,
)

__all__ = [
    "LAYOUTS",
    "Corpus",
    "CorpusSpec",
    "compute_fingerprint",
    "find_corpus",
    "is_installed",
    "load_corpus",
    "read_corpus",
]
