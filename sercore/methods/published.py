"""Published results, in percent. None of them was measured here."""

import pandas as pd

MCIL_ACCURACY = pd.DataFrame(
    [
        ["DenseNet", 60.4, 62.2, 63.5, 67.0, 63.94, 65.47],
        ["ResNet", 56.9, 61.4, 60.5, 67.3, 62.55, 65.38],
        ["VGG", 54.5, 60.3, 63.0, 66.0, 64.04, 65.14],
        ["AlexNet", 56.6, 58.6, 58.5, 64.0, 63.86, 64.23],
        ["SqueezeNet", 56.3, 60.1, 64.0, 67.0, 52.03, 62.70],
    ]
).set_index(0)
"""Zhou et al.: accuracy on D3 of each of five members."""
MCIL_ACCURACY.index.name = None
MCIL_ACCURACY.columns = pd.MultiIndex.from_product(
    [
        ["MAS, published", "IEMOCAP, published", "FAU-AIBO, published"],
        ["before", "after"],
    ]
)

MCIL_KAPPA = pd.DataFrame(
    {"before": [0.5088, 0.5245, 0.3554], "rise": [0.15, 0.19, 0.25]},
    index=["MAS, published", "IEMOCAP, published", "FAU-AIBO, published"],
)
"""Zhou et al.: Fleiss' kappa among five members on D3, as a fraction."""

MCIL_BASELINES = pd.DataFrame.from_dict(
    {
        "deep-spectrum": [47.5, 55.3, 61.31],
        "attention-pooling": [53.8, 57.8, 63.8],
        "capsules": [52.0, 57.0, 61.39],
        "centre-loss": [57.2, 56.3, 63.89],
        "emotion-existence": [None, 53.67, None],
        "tri-training": [33.4, 42.03, 62.41],
        "majority-voting": [59.1, 65.0, 62.2],
        "mcil": [62.2, 67.0, 65.47],
    },
    orient="index",
    columns=MCIL_KAPPA.index,
)
"""Zhou et al.: accuracy on D3 of MCIL and its baselines."""

MCIL_COMMITTEE_SIZES = pd.DataFrame(
    {
        "3 members": [67.0, 65.2, 65.75],
        "5 members": [67.3, 66.0, 67.0],
        "7 members": [67.25, 65.0, 64.25],
    },
    index=["ResNet", "VGG", "SqueezeNet"],
)
"""Zhou et al.: accuracy on IEMOCAP's D3 after interaction, for members of every committee."""

EMOCEPTION_BASELINES = pd.DataFrame(
    {"UA": [63.9, 59.4, 61.6, 62.7, 68.0], "WA": [62.8, 68.8, 71.3, 74.3, 75.9]},
    index=["recurrent", "cnn-lstm", "phoneme-cnn", "emoception-1-mfsc", "emoception-2-mfsc"],
)
"""Singh et al.: Emoception and its baselines, on MFSC."""

EMOCEPTION = pd.DataFrame(
    {"UA": [62.7, 62.1, 68.0, 69.1], "WA": [74.3, 73.5, 75.9, 75.3]},
    index=["model 1, MFSC", "model 1, MFCC", "model 2, MFSC", "model 2, MFCC"],
)
"""Singh et al.: four classes of IEMOCAP's improvised speech."""

EMOCEPTION_AUXILIARY = 75.5
"""Singh et al.: the auxiliary task's accuracy for model 2 on MFCC."""

EMOBOX_RAVDESS = {"Whisper large v3": 75.3, "WavLM large": 72.0}
"""The EmoBox leaderboard: UA on RAVDESS's eight classes, with the folds used here."""


def join_mcil_accuracy(measured: pd.DataFrame) -> pd.DataFrame:
    """Join members' `measured` accuracies with those published for each network's family."""
    families = {name.lower(): name for name in MCIL_ACCURACY.index}
    rows = [
        next((name for prefix, name in families.items() if member.startswith(prefix)), member)
        for member in measured.index
    ]
    published = MCIL_ACCURACY.reindex(rows).set_axis(measured.index)
    return pd.concat([measured.round(1), published], axis=1).astype(object).fillna("")
