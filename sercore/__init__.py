"""Speech emotion recognition: the code that the workbook's notebooks share."""

# Loaded on first use, so that importing the package does not import torch.
__lazy_modules__ = [
    "sercore.agreement",
    "sercore.corpora",
    "sercore.audio.features",
    "sercore.evaluation",
    "sercore.methods.committee_system",
    "sercore.methods.emoception",
    "sercore.methods.experiment",
    "sercore.methods.network_system",
    "sercore.methods.psychometrics",
    "sercore.methods.system",
    "sercore.training",
    "sercore.inference.embedding",
    "sercore.inference.recogniser",
    "sercore.inference.timelines",
]

from sercore.agreement import fleiss_kappa
from sercore.audio.features import extract_features
from sercore.corpora import load_corpus
from sercore.errors import SercoreError
from sercore.evaluation import compare_systems
from sercore.inference.embedding import embed
from sercore.inference.recogniser import Recogniser
from sercore.inference.timelines import format_timeline
from sercore.methods.committee_system import McilSystem
from sercore.methods.emoception import EmoceptionSystem
from sercore.methods.experiment import Experiment
from sercore.methods.network_system import NetworkSystem
from sercore.methods.psychometrics import joint_sigma
from sercore.methods.system import System
from sercore.training import TrainingConfig
from sercore.utils import source_hashing  # noqa: F401  # Records the source files' state at import.

__all__ = [
    "EmoceptionSystem",
    "Experiment",
    "McilSystem",
    "NetworkSystem",
    "Recogniser",
    "SercoreError",
    "System",
    "TrainingConfig",
    "compare_systems",
    "embed",
    "extract_features",
    "fleiss_kappa",
    "format_timeline",
    "joint_sigma",
    "load_corpus",
]
