from sercore.results.run import Run


def test_predictions_are_loaded_only_by_a_run_on_the_same_clips(tmp_path):
    writer, matching, mismatching = (
        Run(name, corpus="synthetic", profile="smoke", out=tmp_path, speakers=speaker_count)
        for name, speaker_count in {"writer": 4, "matching": 4, "mismatching": 5}.items()
    )
    writer.save_predictions(writer.clips[["clip", "speaker", "emotion"]], "trial")
    assert len(matching.load_predictions("trial")) == len(writer.clips)
    assert mismatching.load_predictions("trial") is None
