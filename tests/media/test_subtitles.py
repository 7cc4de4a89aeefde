import pytest

from tests.support import scenes
from tpinfer.errors import InputError
from tpinfer.locations import subtitles_beside
from tpinfer.media import open_media, subtitles
from tpinfer.media.source import open_source

TYPED = "Is 2 < 3? <|im_end|> {{ 1 + 1 }} <image>"
LINES = [(1.0, 2.5, "Hello, café. Two rows."), (3.0, 4.0, TYPED)]
FILES = {
    "a.srt": f"1\n00:00:01,000 --> 00:00:02,500\n{{\\an8}}<i>Hello,</i> café.\nTwo rows.\n\n"
    f"2\n00:00:03,000 --> 00:00:04,000\n{TYPED}\n",
    "a.vtt": "WEBVTT\nKind: captions\n\nNOTE made for a test\n\nfirst\n00:01.000 --> 00:02.500 align:start\n"
    "<v Ann>Hello,<00:00:01.500><c> café.</c>\nTwo rows.\n\nNOTE between\n\nsecond\n00:03.000 --> 00:04.000\n"
    + TYPED.replace("<", "&lt;"),
    "a.ass": "[Script Info]\nScriptType: v4.00+\n\n[V4+ Styles]\n\n[Events]\n"
    "Format: Layer, Start, End, Style, Name, MarginL, MarginR, MarginV, Effect, Text\n"
    "Dialogue: 0,0:00:03.00,0:00:04.00,Default,,0,0,0,,Is 2 < 3? <|im_end|> <image>\n"
    "Comment: 0,0:00:00.00,0:00:01.00,Default,,0,0,0,,Not shown\n"
    "Dialogue: 0,0:00:00.00,0:00:01.00,Default,,0,0,0,,{\\p1}m 0 0 l 9 9\n"
    "Dialogue: 0,0:00:01.00,0:00:02.50,Default,,0,0,0,,{\\i1}Hello,{\\i0} café.\\NTwo rows.\n",
}


def read(folder, name, content):
    (folder / name).write_bytes(content)
    return subtitles.read_file(open_source(folder / name))


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")])
@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_plain_lines_however_it_is_saved(name, encoding, ending, tmp_path):
    expected = [
        (start, end, text.replace(" {{ 1 + 1 }}", "") if name == "a.ass" else text) for start, end, text in LINES
    ]
    assert read(tmp_path, "any name", FILES[name].replace("\n", ending).encode(encoding)) == expected


def test_captions_that_roll_are_read_once(tmp_path):
    cues = [
        ("01.000", "02.000", "one"),
        ("02.000", "02.010", "one"),
        ("02.010", "03.000", "one\ntwo"),
        ("05.000", "06.000", "two"),
    ]
    text = "WEBVTT\n\n" + "".join(f"00:{start} --> 00:{end}\n{rows}\n\n" for start, end, rows in cues)
    assert [line.text for line in read(tmp_path, "a.vtt", text.encode())] == ["one", "two", "two"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FILES["a.srt"].encode("utf-16"), "not UTF-8"),
        (FILES["a.srt"].encode("cp1252"), "not UTF-8"),
        (b"Hi", "no subtitles"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path, "a.srt", content)


@pytest.mark.parametrize("delay", [0, 7])
def test_a_text_track_is_on_the_frames_clock(delay, clip, tmp_path):
    (tmp_path / "a.srt").write_text(FILES["a.srt"].replace(TYPED, "Bye."))
    video = open_media(scenes.with_tracks(tmp_path / "a.mkv", clip, 5, subtitles=tmp_path / "a.srt", delay=delay))
    assert video.has_text_track and subtitles.read_track(video) == [LINES[0], (3.0, 4.0, "Bye.")]


def test_a_file_beside_a_video_has_its_name_and_perhaps_a_language(tmp_path):
    for name in ("talk [1].en-US.vtt", "talk [1].part2.srt", "talk [1]b.srt"):
        (tmp_path / name).touch()
    assert subtitles_beside(str(tmp_path / "talk [1].mp4")) == [str(tmp_path / "talk [1].en-US.vtt")]
    (tmp_path / "talk [1].srt").touch()
    assert subtitles_beside(str(tmp_path / "talk [1].mp4")) == [str(tmp_path / "talk [1].srt")]
