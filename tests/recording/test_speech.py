"""Speech and subtitles, through the commands and the server, with whisper-tiny."""

import json
import re

import pytest

from tests.support import clips, scenes
from tests.support.api import data_url, media_part, server
from tests.support.ranks import run
from tpinfer.media import open_media
from tpinfer.media.sound import RATE, read_sound

#: The third lies across the edge between two blocks.
SAID = {12: "The weather is very nice today.", 70: "Please open the window.", 299: "Good morning to all of you."}
SRT = "1\n00:00:01,000 --> 00:00:02,000\nHello there\n"


@pytest.fixture(scope="module")
def whisper(released):
    return released("openai/whisper-tiny")


@pytest.fixture(scope="module")
def talk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("talk")
    sounds = [(30, scenes.tune(20)), *((time, scenes.spoken(text)) for time, text in SAID.items())]
    return scenes.with_tracks(
        folder / "talk.mp4", scenes.write_slides(folder / "mute.mp4", 330, [], rate=1), 330, sounds
    )


def assert_heard(transcript, times):
    assert [line["start"] for line in transcript] == pytest.approx(times, abs=2), transcript
    for line, time in zip(transcript, times):
        words = [set(re.findall(r"\w+", text.lower())) for text in (line["text"], SAID[time])]
        assert len(words[0] & words[1]) >= 2 and line["end"] > line["start"], transcript


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_sound_is_on_the_frames_clock_wherever_it_is_read_from(name, clip, tmp_path):
    video = open_media(scenes.with_tracks(tmp_path / name, clip, 5, [(3, scenes.tune(1))], delay=9))
    for start in (0, 2):
        loud = abs(read_sound(video, start, 5)) > 0.05
        assert start + loud.argmax() / RATE == pytest.approx(3, abs=0.1)


def test_ranks_share_the_speech_once_and_silence_and_music_give_no_words(talk, whisper, moe, tmp_path):
    words = (talk, "--model", moe, "--max-frames", 4, "--max-tokens", 1, "--json")
    heard = (*words, "--transcribe", "--speech-model", whisper)
    env = {"XDG_CACHE_HOME": str(tmp_path)}
    first = run(2, *heard, "--kernels", "torch", "--verbose", env=env)
    assert_heard(first.json["media"][0]["transcript"], list(SAID))
    assert "Rank 0 has transcribed" in first.err and "Rank 1 has transcribed" in first.err
    again = run(1, *heard, "--kernels", "torch", "--video-start", 60, "--video-end", 80, env=env)
    assert again.json["media"][0]["transcript"] == first.json["media"][0]["transcript"][1:2]
    assert "Transcribing" in first.err and "Transcribing" not in again.err

    deaf = run(1, *words)
    assert "--transcribe adds" in deaf.err and "--frame-selection changes" in deaf.err
    assert "transcript" not in deaf.json["media"][0]
    with_speech, without = (run(1, "plan", *flags).json for flags in (heard, words))
    assert with_speech["ranks"][0]["speech_bytes"] > 150e6 and with_speech["prompt_tokens"] > without["prompt_tokens"]


def test_rows_have_their_own_subtitles_and_a_changed_file_is_noticed(clip, moe, tmp_path):
    (tmp_path / "a.srt").write_text(SRT)
    (tmp_path / "in.csv").write_text(f"id,media,subtitles,frame_selection\n1,{clip},a.srt,changes\n2,{clip},,\n")
    command = ("batch", tmp_path / "in.csv", "--output", tmp_path / "out.jsonl", "--model", moe, "--max-tokens", 1)
    assert run(1, *command).code == 0
    lines = sorted(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()), key=lambda line: line["id"])
    assert [line["media"][0].get("transcript") for line in lines] == [
        [{"start": 1, "end": 2, "text": "Hello there"}],
        None,
    ]
    (tmp_path / "a.srt").write_text(SRT + "again\n")
    assert "has since changed" in run(1, *command).error


def test_the_server_reads_subtitles_and_speech_within_its_rules(talk, whisper, moe, tmp_path):
    allowed = tmp_path / "allowed"
    allowed.mkdir()
    (tmp_path / "secret.srt").write_text(SRT)
    (allowed / "a.srt").symlink_to(tmp_path / "secret.srt")
    video = media_part(clips.write_video(allowed / "a.mp4", map(clips.numbered, range(30))), "video_url")
    spoken = media_part(data_url(talk), "video_url") | {"video_end": 20, "max_frames": 2}
    flags = ("--allowed-local-media-path", allowed, "--max-model-len", 4000, "--kernels", "torch")
    with server(2, moe, *flags, "--speech-model", whisper, env={"XDG_CACHE_HOME": str(tmp_path)}) as api:
        for subtitles in ("auto", str(tmp_path / "secret.srt")):
            assert "outside" in api.chat([video | {"subtitles": subtitles}])["message"]
            assert "outside" in api.chat([video], mm_processor_kwargs={"subtitles": subtitles})["message"]
        sent = api.chat([video | {"subtitles": data_url(tmp_path / "secret.srt")}], max_tokens=1)
        heard = api.chat([spoken | {"transcribe": True}], max_tokens=1)
        assert "1 line" in " ".join(sent["notes"]) and "1 line" in " ".join(heard["notes"])
    assert [process.exitcode for process in api.job.processes] == [0, 0]
    with server(1, moe, *flags) as api:
        assert "--speech-model" in api.chat([spoken | {"transcribe": True}])["message"]
