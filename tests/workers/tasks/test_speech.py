import io
import tarfile
from pathlib import Path

import jiwer
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import transformers
from hypothesis import given
from hypothesis import strategies as st

from muster._sdk.packing import files_named_in
from muster_workers.data import audio
from muster_workers.data.audio import decode_audio
from muster_workers.data.cell_refs import Unreadable
from muster_workers.models.hf import speech
from muster_workers.tasks.automatic_speech_recognition.normalization import normalized
from muster_workers.tasks.automatic_speech_recognition.task import aligned
from tests.support.generators import write_rows
from tests.support.tiny_heads import RATE, save_ctc, save_whisper, wav

CLIPS = {f"7-1-{number}": wav(number, 0.4 + number) for number in range(3)}
TEXTS = dict(zip(CLIPS, ["A b.", "Don't, c", "d e f"], strict=True))


def read(clip):
    return soundfile.read(io.BytesIO(clip), dtype="float32")[0]


def saved(values, rate, **options):
    soundfile.write(file := io.BytesIO(), values, rate, **options)
    return file.getvalue()


@pytest.fixture(scope="module")
def ctc(tmp_path_factory):
    save_ctc(folder := tmp_path_factory.mktemp("ctc"))
    pipeline = transformers.pipeline("automatic-speech-recognition", str(folder), device="cpu")
    heard = [pipeline(read(clip))["text"] for clip in CLIPS.values()]
    return {"model": f"hf:{folder}", "task": "automatic-speech-recognition"}, heard


def with_clips(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, clip in CLIPS.items():
        (folder / f"{name}.wav").write_bytes(clip)
    return folder


def librispeech(folder):
    (with_clips(folder / "test-other/7/1") / "7-1.trans.txt").write_text(
        "".join(f"{k} {v}\n" for k, v in TEXTS.items())
    )
    with_clips(folder / "test-clean/7/1")
    (folder / "README.TXT").write_text("About it")
    return {"data": str(folder), "split": "test-other"}


def texts_beside(folder):
    for name, text in TEXTS.items():
        (with_clips(folder) / f"{name}.txt").write_text(f"\ufeff{text}\r\n")
    return {"data": str(folder)}


def common_voice(folder):
    with_clips(folder / "clips")
    (folder / "test.tsv").write_text(
        "client_id\tpath\tsentence\n" + "".join(f"x\t{k}.wav\t{v}\n" for k, v in TEXTS.items())
    )
    return {"data": str(folder / "test.tsv")}


def of_the_hub(folder):
    cells = [{"bytes": clip, "path": "gone.wav"} for clip in CLIPS.values()]
    pq.write_table(
        pa.table({"file": ["/gone.wav"] * 3, "audio": cells, "text": list(TEXTS.values())}), folder / "a.parquet"
    )
    return {"data": str(folder / "a.parquet")}


def arrays(folder):
    cells = ({"path": "gone.wav", "array": read(clip).tolist(), "sampling_rate": RATE} for clip in CLIPS.values())
    rows = [{"audio": cell, "sentence": text} for cell, text in zip(cells, TEXTS.values(), strict=True)]
    return {"data": write_rows(folder / "a.jsonl", rows)}


def shard(folder):
    texts_beside(folder / "files")
    with tarfile.open(folder / "a.tar", "w") as tar:
        for file in sorted((folder / "files").iterdir()):
            tar.add(file, file.name)
    return {"data": str(folder / "a.tar")}


@pytest.mark.parametrize("layout", [librispeech, texts_beside, common_voice, of_the_hub, arrays, shard])
def test_each_layout_gives_jiwers_rates_of_the_pipelines_texts(ranks, ctc, tmp_path, layout):
    ended = ranks.succeed("evaluate", **ctc[0], **layout(tmp_path))
    assert [row["output"] for row in ended.predictions()] == ctc[1]
    texts = ["a b", "don't c", "d e f"], [normalized(each, "basic") for each in ctc[1]]
    assert ended.result["metrics"] == pytest.approx({"wer": jiwer.wer(*texts), "cer": jiwer.cer(*texts)})
    assert ended.result["provenance"]["preprocessing"]["normalization"] == "basic"


def test_clips_without_texts_can_only_be_predicted(ranks, ctc, tmp_path):
    params = ctc[0] | {"data": str(with_clips(tmp_path))}
    assert "has no column 'text'" in ranks.refuse("evaluate", **params)
    assert "cannot be told a language" in ranks.refuse("predict", **params, task_args={"language": "de"})
    (tmp_path / "short.wav").write_bytes(wav(0, 0.001))
    rows = ranks.succeed("predict", **params, keep=["sample"]).predictions()
    assert [(row["sample"], row["prediction"]) for row in rows[:3]] == list(
        zip([f"{k}.wav" for k in CLIPS], ctc[1], strict=True)
    )


def test_a_lone_clip_is_heard_and_a_lost_one_is_named(ranks, ctc, tmp_path):
    params = ctc[0] | librispeech(tmp_path)
    assert "its splits are test-clean, test-other" in ranks.refuse("evaluate", **params | {"split": "test"})
    (tmp_path / "test-other/7/1/7-1-0.wav").rename(tmp_path / "one.wav")
    assert (
        "have no clip, such as that of test-other/7/1/7-1-0"
        in ranks.succeed("evaluate", **params).result["warnings"][0]
    )
    assert (
        ranks.succeed("predict", **ctc[0], data=str(tmp_path / "one.wav")).predictions()[0]["prediction"] == ctc[1][0]
    )


def test_common_voices_clips_are_uploaded_with_its_table(tmp_path):
    named = files_named_in(Path(common_voice(tmp_path)["data"]), (".wav",))
    assert list(named) == [f"clips/{name}.wav" for name in CLIPS]


def test_whisper_hears_all_of_a_clip_that_is_longer_than_its_window(ranks, tmp_path):
    save_whisper(tmp_path / "model")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(tmp_path / "model")
    processor, expected = transformers.WhisperProcessor.from_pretrained(tmp_path / "model"), []
    for values in map(read, CLIPS.values()):
        is_long = len(values) > RATE
        inputs = processor(
            values, truncation=False, padding="longest" if is_long else "max_length", return_tensors="pt"
        )
        expected += processor.batch_decode(
            model.generate(**inputs, return_timestamps=is_long), skip_special_tokens=True
        )
    params = {"model": f"hf:{tmp_path}/model", "task": "automatic-speech-recognition"}
    rows = ranks.succeed("predict", **params, data=str(with_clips(tmp_path / "clips"))).predictions()
    assert [row["prediction"] for row in rows] == [each.strip() for each in expected]
    assert any(expected[1:])


@given(st.integers(1, 300), st.integers(0, 9), st.integers(1, 40))
def test_the_windows_of_a_long_clip_count_each_moment_once_and_with_its_context(length, margin, more):
    windows = list(speech.ctc_windows(length, 2 * margin + more, margin))
    assert [moment for _, kept in windows for moment in kept] == list(range(length))
    for window, kept in windows:
        assert len(window) <= 2 * margin + more
        assert (window.start, window.stop) == (max(kept.start - margin, 0), min(kept.stop + margin, length))


@pytest.mark.parametrize(
    ("rate", "options"), [(44_100, {"format": "FLAC"}), (8000, {"format": "WAV", "subtype": "PCM_24"})]
)
def test_audio_is_mixed_down_and_resampled_without_aliasing(rate, options):
    def tone(pitch, own_rate):
        return 0.3 * np.sin(2 * np.pi * pitch * np.arange(own_rate) / own_rate)

    too_high = tone(13_000, rate) if rate > RATE else 0
    channels = np.stack([2 * tone(440, rate) + too_high, 2 * tone(700, rate)], axis=1)
    decoded = decode_audio(saved(channels, rate, **options), RATE)
    for array in (channels, channels.T):
        assert decode_audio({"array": array.tolist(), "sampling_rate": rate}, RATE) == pytest.approx(decoded, abs=1e-3)
    np.testing.assert_allclose(decoded[200:-200], (tone(440, RATE) + tone(700, RATE))[200:-200], atol=2e-3)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (b"<html>", "not a whole WAV"),
        (wav(0, 0), "empty"),
        (wav(0, 2), "over a clip's limit"),
        (wav(0, 1, rate=10), "sampling rate of 10"),
        (saved([np.nan], RATE, format="WAV", subtype="FLOAT"), "NaN"),
        (wav(0)[:-2000], "cut short"),
        (saved(read(wav(0)), RATE, format="FLAC")[:-500], "not a whole WAV"),
        (None, "names no file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_clip_is_unreadable(monkeypatch, cell, message):
    monkeypatch.setattr(audio, "LONGEST_S", 1)
    with pytest.raises(Unreadable, match=message):
        decode_audio(cell, RATE)


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("basic", "mr o'neil paid twenty one क्या"),
        ("none", "'Mr. O\N{RIGHT SINGLE QUOTATION MARK}Neil' paid twenty-one! क्या"),
    ],
)
def test_normalizations(method, expected):
    assert normalized(" 'Mr. O\N{RIGHT SINGLE QUOTATION MARK}Neil'  paid twenty-one! क्या\n", method) == expected


def test_whispers_normalization_spells_numbers_and_titles_alike():
    assert normalized("Mr. Smith won't pay twenty-one!", "english") == "mister smith will not pay 21"


@given(*[st.lists(st.sampled_from("abc"), max_size=8).map(" ".join)] * 2)
def test_an_alignment_has_both_texts_and_the_fewest_mistakes(label, prediction):
    pairs, counted = aligned(label, prediction), jiwer.process_words(label, prediction)
    assert [" ".join(filter(None, (pair[side] for pair in pairs))) for side in (0, 1)] == [label, prediction]
    assert (
        sum(right != given for right, given in pairs) == counted.substitutions + counted.deletions + counted.insertions
    )
