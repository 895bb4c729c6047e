"""Miniature corpora in the licensed corpora's layouts, with synthetic audio and labels."""

import shutil
from collections import defaultdict

EMOTIONS = ["neutral", "happy", "sad", "angry"]


def _iterate_takes(synthetic, speaker_count):
    """Yield `(path, speaker, emotion, take)`. Speakers count from 1, emotions and takes from 0."""
    clear_clips = synthetic.query("clarity > 0.75 and emotion in @EMOTIONS")
    for (speaker, emotion), clips in clear_clips.groupby(["speaker", "emotion"]):
        if int(speaker) <= speaker_count:
            for take, path in enumerate(clips.path[:2]):
                yield path, int(speaker), EMOTIONS.index(emotion), take


def _write_tree(root, audio_files, text_files):
    for name, source in audio_files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, root / name)
    for name, text in text_files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, encoding="latin-1", newline="\r\n")
    return root


def make_iemocap(directory, synthetic):
    audio_files, text_files = {}, defaultdict(str)
    labels = ["Neutral state", "Happiness", "Sadness", "Anger"]
    for path, speaker, emotion, take in _iterate_takes(synthetic, 6):
        session, sex = (speaker + 1) // 2, "FM"[speaker % 2]
        dialog = f"Ses0{session}F_{['impro01', 'script01_1b'][take]}"
        name, session_directory = f"{dialog}_{sex}00{emotion}", f"Session{session}"
        audio_files[f"{session_directory}/sentences/wav/{dialog}/{name}.wav"] = path
        label = "xxx" if (speaker, emotion, take) == (6, 3, 1) else EMOTIONS[emotion][:3]
        third_rating = "Frustration; " * take + labels[emotion]
        text_files[f"{session_directory}/dialog/EmoEvaluation/{dialog}.txt"] += (
            f"% [START_TIME - END_TIME] TURN_NAME EMOTION [V, A, D]\n\n"
            f"[1.2000 - 3.4500]\t{name}\t{label}\t[1.5000, 4.0000, 3.5000]\n"
            f"C-E1:\t{labels[emotion]};\t()\n"
            f"C-E2:\t{labels[emotion]};\t(curt; Fear)\n"
            f"C-E4:\t{third_rating};\t()\nC-{sex}1:\tDisgust;\t()\n"
            "A-E3:\tval 2; act 4; dom  ;\t()\n\n"
        )
        text_files[f"{session_directory}/dialog/transcriptions/{dialog}.txt"] += (
            f"{name} [001.2000-003.4500]: Oh.\nM: Hm.\n"
        )
        if take or emotion:
            text_files[f"{session_directory}/sentences/ForcedAlignment/{dialog}/{name}.phseg"] = (
                "\t SFrm  EFrm   SegAScr Phone\n\t    0    11   -512004 SIL\n"
                "\t   12    30    -90417 OW SIL SIL s\n Total score:    -602421\n"
            )
    audio_files["Session1/dialog/wav/Ses01F_impro01.wav"] = path
    text_files["Session1/dialog/EmoEvaluation/._Ses01F_impro01.txt"] = "\0\5\xff"
    text_files["Session1/sentences/wav/Ses01F_impro01/._Ses01F_impro01_M000.wav"] = "\0\5\xff"
    return _write_tree(directory / "IEMOCAP_full_release", audio_files, text_files)


def make_aibo(directory, synthetic):
    audio_files, text_files = {}, defaultdict(str)
    labels = "labels/IS2009EmotionChallenge/chunk_labels_{}cl_corpus.txt"
    for path, speaker, emotion, take in _iterate_takes(synthetic, 6):
        name = f"{['Mont', 'Ohm'][speaker % 2]}_{(speaker + 1) // 2:02}_00{emotion}_0{take}"
        audio_files[f"wav/{name}.wav"] = path
        text_files[labels.format(5)] += f"{name} {'NPRA'[emotion]} {['1', '0.6'][take]}\n"
        text_files[labels.format(2)] += (
            f"{name} {'NEG' if emotion > 1 else 'IDL'} {['1', '0.8'][take]}\n"
        )
        text_files["transliteration.txt"] += f"{name} geh zurück\n"
    return _write_tree(directory / "aibo", audio_files, text_files)


def make_mas(directory, synthetic):
    names = ["neutral", "elation", "sadness", "anger"]
    audio_files = {
        f"data/{speaker:03}/{names[emotion]}/utterance/201{take + 1}.wav": path
        for path, speaker, emotion, take in _iterate_takes(synthetic, 6)
    }
    audio_files["data/001/anger/phrase/1011.wav"] = synthetic.path[0]
    return _write_tree(directory / "man_aff_spch", audio_files, {})


def make_podcast(directory, synthetic):
    audio_files, labels = {}, ["Neutral", "Happy", "Sad", "Angry"]
    consensus = "FileName,EmoClass,EmoAct,EmoVal,EmoDom,SpkrID,Gender,Split_Set\n"
    detailed = "FileName,EmoDetail\n"
    for path, speaker, emotion, take in _iterate_takes(synthetic, 7):
        name = f"MSP-PODCAST_{speaker:04}_00{emotion}{take}.wav"
        audio_files[f"Audios/{name}"] = path
        label = "X" if (speaker, emotion, take) == (6, 3, 1) else "NHSA"[emotion]
        consensus += (
            f"{name},{label},4.0,4.0,4.0,{'Unknown' if speaker == 7 else speaker},Male,Train\n"
        )
        for primary in [labels[emotion]] * (4 - take) + ["Other-tired"] * (1 + take):
            detailed += f'{name},"WORKER01; {primary}; Sad,Fear; A:4.0; V:4.0; D:4.0;"\n'
    text_files = {"Labels/labels_consensus.csv": consensus, "Labels/labels_detailed.csv": detailed}
    return _write_tree(directory / "podcast", audio_files, text_files)


FACTORIES = {
    "iemocap": make_iemocap,
    "fau-aibo": make_aibo,
    "mas": make_mas,
    "msp-podcast": make_podcast,
}
