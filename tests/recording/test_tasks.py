"""`find` and `timeline`: their logic with scripted replies, and then the commands."""

import itertools
import json
import signal

import pysubs2
import pytest
from PIL import Image

import tpinfer
from tests.support import clips, scenes
from tests.support.engines import family_of
from tests.support.ranks import on_ranks, run, start, until
from tpinfer.families.lines import LineReader
from tpinfer.options import RequestOptions
from tpinfer.recording import writing
from tpinfer.recording.asking import Reply, Studio
from tpinfer.recording.chapters import _title, timeline
from tpinfer.recording.results import Chapter, Timeline, Window
from tpinfer.recording.search import search

#: A minute of movement, and later one short slide.
SLIDES = [*((30 + n, 31 + n, clips.noise(9, 9, 1 + n)) for n in range(60)), (200, 204, clips.noise(9, 9, 99))]


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    lines = [f"{n}\n00:04:{n:02},000 --> 00:04:{n:02},900\n{text}\n" for n, text in enumerate(["Hm."] * 20, 10)]
    lines[3], lines[15] = lines[3].replace("Hm.", "Two RED cars!"), lines[15].replace("Hm.", "A crimson vehicle.")
    (folder / "a.srt").write_text("\n".join(lines))
    return scenes.write_slides(folder / "a.mp4", 300, SLIDES)


def scripted(make_task, moe, reply, context=10_000, **options):
    """Returns the task's result, and all its questions."""
    task = make_task(
        Studio(family_of(moe).prompter, RequestOptions(**options), LineReader(), context, lambda clip: None)
    )
    asked, replies = [], None
    while True:
        try:
            questions = task.send(replies).questions
        except StopIteration as ended:
            return ended.value, asked
        asked += questions
        replies = list(map(reply, questions))


def test_a_search_is_coarse_then_fine_and_reads_what_was_said(video, moe):
    def reply(question):
        if not question.frames:
            return Reply("", 0.7 * ("crimson" in question.text))
        time = question.frames.samples[0].time
        return Reply("", 0.9 if 200 <= time < 204 else 0.8 if 50 <= time < 54 else 0.01)

    matches, asked = scripted(lambda studio: search(studio, "red cars", [video]), moe, reply, subtitles="auto")
    spans = [(match.start, match.end, match.score) for match in matches]
    assert spans == [(253, 253.9, 1), (200, 204, 0.9), (50, 54, 0.8), (265, 265.9, 0.7)]
    assert sum(bool(question.frames) for question in asked) < 35


def test_windows_cover_the_video_alike_ones_join_and_long_notes_are_condensed(video, moe):
    def reply(question):
        if not question.frames:
            return Reply('Title: "At 9:99:99."\nMore', 0)
        time = question.frames.samples[0].time
        return Reply("things move about quickly" if 30 <= time < 90 else f"still{time:.0f} " * 9, 0)

    found, asked = scripted(lambda studio: timeline(studio, video, "Who?"), moe, reply, context=600, subtitles="auto")
    assert [window.start for window in found.windows] == [0, 30, 60, 90, 200, 204, 250, 269]
    for spans in (found.windows, found.chapters):
        assert spans[-1].end == 300 and all(one.end == other.start for one, other in itertools.pairwise(spans))
    assert found.chapters[1] == Chapter(30, 90, "At 9:99:99")
    assert sum(len(question.frames.lines) for question in asked if question.frames) == 20
    assert "Who?" in asked[-1].text and max(len(question.text) for question in asked) < 450


def test_a_models_text_stays_text_in_markdown_and_webvtt():
    hostile = "![x](http://a/b) <img src=x> --> & more"
    found = Timeline([Window(0, 3700.5, hostile)], [Chapter(0, 3700.5, hostile)], "# Sum")
    assert "<img" not in writing.as_markdown(found).replace("\\<", "") and "![x]" not in writing.as_markdown(found)
    [cue] = pysubs2.SSAFile.from_string(writing.as_webvtt(found))
    assert (cue.start, cue.end) == (0, 3_700_500) and "&lt;img src=x&gt; --&gt; &amp;" in cue.text


def find_and_describe(folder, video, options):
    with tpinfer.Engine(folder, **options) as engine:
        matches = engine.find("a cat", [video], video_start=80)
        with pytest.raises(tpinfer.InputError, match="no such file"):
            engine.find("a cat", "missing.mp4")
        return matches, engine.timeline(video, max_tokens=5, video_start=80)


def test_replicas_give_what_one_rank_does_on_every_rank(moe, video):
    [(matches, alone)] = on_ranks(1, find_and_describe, moe, video, {})
    for shared_matches, shared in on_ranks(2, find_and_describe, moe, video, {"data_parallel_size": 2}):
        assert shared == alone and [match.start for match in shared_matches] == [match.start for match in matches]
    assert [window.start for window in alone.windows] == [80, 90, 200, 204]


def slow_down():
    import time

    from tpinfer.recording.journal import Journal

    add = Journal.add
    Journal.add = lambda *args: (add(*args), time.sleep(1))


def test_a_killed_timeline_goes_on_where_it_stopped(moe, video, tmp_path):
    words = ("timeline", video, "--model", moe, "--max-tokens", 5, "--kernels", "torch", "--json")
    env = {"XDG_CACHE_HOME": str(tmp_path)}
    job = start(1, *words, env=env, before=slow_down)
    until(lambda: any(path.read_text().count("\n") >= 2 for path in tmp_path.glob("tpinfer/unfinished/*")), 120)
    job.processes[0].kill()
    assert job.wait(60).code in (-signal.SIGKILL, 128 + signal.SIGKILL)
    resumed = run(2, *words, "--output", tmp_path / "a.vtt", env=env)
    assert "Going on from" in resumed.err and not list(tmp_path.glob("tpinfer/unfinished/*"))
    assert resumed.json == run(1, *words, "--output", tmp_path / "a.json", env=env).json
    assert resumed.json == json.loads((tmp_path / "a.json").read_text())
    assert len(pysubs2.load(tmp_path / "a.vtt")) == len(resumed.json["chapters"])


def test_a_short_span_has_a_length_and_a_long_title_ends_at_a_word():
    assert [writing.span_text(5, end) for end in (5.3, 7.3)] == ["0:00:05-0:00:06", "0:00:05-0:00:07"]
    assert _title("Title: " + "elephant " * 20) == " ".join(["elephant"] * 9)
    assert _title("象" * 100) == "象" * 80 and _title("") == ""


def test_smolvlm_finds_a_cat_and_says_when_there_is_none(released, shared, tmp_path):
    cat, coffee = (
        Image.open(shared(f"media/{name}.png")).convert("RGB").resize((320, 192)) for name in ("chelsea", "coffee")
    )
    video = clips.write_video(tmp_path / "a.mp4", scenes.camera(coffee, [(70, 74, cat, (0, 0))], 100, 1), rate=1)
    flags = ("--model", released("HuggingFaceTB/SmolVLM2-256M-Video-Instruct"))
    found = run(1, "find", "a cat", video, *flags, "--save-frames", tmp_path / "found.png")
    assert found.out.startswith("0:01:10-0:01:14  0.") and found.out.count("\n") == 1, found.out + found.err
    assert Image.open(tmp_path / "found.png").width > 320 and "1 frame in a question" in found.err
    none = run(1, "find", "a cat", video, *flags, "--video-end", 60, "--json")
    assert none.json == {"matches": []} and "Nothing matches" in none.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("find", "a cat"), "then videos"),
        (("find", "a cat", "missing.mp4"), "no such file"),
        (("find", "a cat", "a.mp4", "--save-frames", "hits"), "ends in .png"),
        (("timeline", "a.mp4", "--output", "a.doc"), ".json, .md, .vtt"),
        (("timeline", "a.mp4", "--output", "/missing/a.md"), "cannot be written"),
        (("timeline", "a.mp4", "--subtitles", "missing.srt"), "no such file"),
    ],
)
def test_mistakes_are_refused_before_the_model_loads(words, message):
    assert message in run(1, *words, "--model", "no/such-model").error
