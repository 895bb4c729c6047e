"""The names of systems and columns as a paper would print them."""

import re

_SYSTEM_NAMES = {
    "accurate": "Whisper large-v3-turbo (accurate)",
    "fast": "Whisper base (fast)",
    "best": "Selected encoder",
    "mcil before": "MCIL, before interaction",
    "mcil after": "MCIL",
    "deep-spectrum": "Deep Spectrum",
    "attention-pooling": "Attention pooling",
    "capsules": "Capsule network",
    "centre-loss": "Centre loss",
    "emotion-existence": "Emotion existence",
    "tri-training": "Tri-training",
    "majority-voting": "MCIL, majority vote",
    "emoception-distilled": "Distilled Emoception",
    "recurrent": "LSTM",
    "cnn-lstm": "CNN-LSTM",
    "phoneme-cnn": "Phoneme CNN",
}
_SYSTEM_PATTERNS = {
    r"^emoception-(\d)-mfsc$": r"Emoception model \1, MFSC",
    r"^emoception-(\d)-mfcc$": r"Emoception model \1, MFCC",
    r"^encoders-mcil-majority (before|after)$": r"Encoders' majority vote, \1 MCIL",
    r"^mcil-majority (before|after)$": r"Majority vote, \1 MCIL",
    r"^(?:encoders-)?mcil-(.+) (before|after)$": r"\1, \2 MCIL",
    r"^fast(?=, \w+ MCIL$)": _SYSTEM_NAMES["fast"],
    r"^mcil$": "MCIL",
    r"(?<![\w/-])whisper-turbo\b": "Whisper large-v3-turbo",
    r"(?<![\w/-])whisper-(tiny|base|small|medium)\b": r"Whisper \1",
    r"(?<![\w/-])wav2vec2-base\b": "wav2vec 2.0 base",
    r"(?<=[a-z]):(\d+)-(\d+)\b": r" (layers \1–\2)",
    r"(?<=[a-z]):(\d+)\b": r" (up to layer \1)",
    r"\bresnet(\d+)\b": r"ResNet-\1",
    r"\bdensenet(\d+)\b": r"DenseNet-\1",
    r"\bvgg(\d+)\b": r"VGG-\1",
    r"\bmobilenet_v2\b": "MobileNetV2",
    r"\binception_v3\b": "Inception-v3",
    r"\balexnet\b": "AlexNet",
}
_COLUMN_NAMES = {
    "F1": "Macro-F1",
    "multilabel_F1": "Multi-label macro-F1",
    "KL": "KL (nats)",
    "JS": "JS (nats)",
    "difference": "ΔUA",
    "kappa": "Fleiss' κ",
    "sigma": "σ",
    "drain": "Misclassified as neutral",
    "right": "Accuracy",
}
_FRACTION = re.compile(r"(?:^|[ _])(?:UA|WA|F1)$|^(?:accuracy|recall|right|drain|difference)$")


def get_system_name(name: str) -> str:
    """Return the display name of a system or committee member. Unknown names are unchanged.

    Examples
    --------
    >>> [*map(get_system_name, ["emoception-2-mfsc", "mcil-vgg16 after", "my_net"])]
    ['Emoception model 2, MFSC', 'VGG-16, after MCIL', 'my_net']
    """
    if name.endswith("-adapted"):
        return f"{get_system_name(name.removesuffix('-adapted'))}, speaker-normalised"
    if name.startswith("encoders-") and not name.startswith("encoders-mcil"):
        name = name.removeprefix("encoders-")
    name = _SYSTEM_NAMES.get(name, name)
    for pattern, replacement in _SYSTEM_PATTERNS.items():
        name = re.sub(pattern, replacement, name)
    return name


def get_column_name(name: str) -> str:
    """Return the display name of a column or metric."""
    return _COLUMN_NAMES.get(name) or re.sub(r"^[a-z]", lambda match: match[0].upper(), name)


def is_fraction(name: str) -> bool:
    """Return whether the column or metric `name` is a fraction that is reported in percent."""
    return bool(_FRACTION.search(name))
