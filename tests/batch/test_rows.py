import json

import pytest

from tpinfer.batch.rows import Defaults, read_rows
from tpinfer.batch.shards import which_shard
from tpinfer.errors import InputError
from tpinfer.options import RequestOptions

DEFAULTS = Defaults(None, None, RequestOptions(max_tokens=9))
CLEAN = [
    {"id": "007", "prompt": 'Say "é", twice;\nplease', "media": ["a b.png", "c.mp4"], "temperature": 0.5},
    {"id": "b", "prompt": "Hi", "max_tokens": 3},
]


@pytest.fixture
def read(tmp_path):
    def rows(text, name="input.csv"):
        (tmp_path / name).write_bytes(text.encode())
        return read_rows([str(tmp_path / name)], DEFAULTS)

    return rows


@pytest.mark.parametrize(
    "text",
    [
        'id,prompt,media,temperature,max_tokens\n007,"Say ""é"", twice;\nplease","a b.png\nc.mp4",0.5,\nb,Hi,,,3\n',
        "\ufeffsep=;\r\nMy questions;;\r\n\r\nID ;Prompt;Media;Temperature;Max tokens;;Notes\r\n"
        '007;"Say ""é"", twice;\r\nplease";"[""a b.png"", ""c.mp4""]";0,5;;;x\r\n;;;;\r\n b ; Hi;;;3.0\r\n\r\n',
        "max_tokens\tid\ttemperature\tmedia\tprompt\n"
        '\t007\t.5\t"a b.png\nc.mp4"\t"Say ""é"", twice;\nplease"\n3\tb\t\t\tHi',
        "\ufeff" + "\r\n\r\n".join(map(json.dumps, CLEAN)),
    ],
)
def test_an_export_reads_as_the_clean_file_does(text, read, tmp_path):
    clean = read("\n".join(map(json.dumps, CLEAN)))
    assert read(text) == clean
    assert clean[0].locations == [str(tmp_path / "a b.png"), str(tmp_path / "c.mp4")]
    assert [row.settings for row in clean] == [{"max_tokens": 9, "temperature": 0.5}, {"max_tokens": 3}]


def test_an_openai_line_is_a_row(read):
    body = {"model": "gpt", "messages": [{"role": "user", "content": "Hi"}], "max_completion_tokens": 3}
    assert read(json.dumps({"custom_id": "b", "method": "POST", "url": "/v1/chat/completions", "body": body})) == read(
        json.dumps(CLEAN[1])
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"id": 1, "prompt": "a"}\n\n{"id": "1", "prompt": "b"}', "line 3: the id '1' is repeated from line 1"),
        ('{"id": 1, "prompt": "a"}\n{"id": 2, ', "line 2: not a whole JSON object"),
        ('{"prompt": "a"}', "line 1: it needs an id"),
        ('{"id": 1}', "line 1: Nothing to answer"),
        ('{"id": 1, "prompt": 5}', "line 1: prompt and system must be text"),
        ('{"id": 1, "prompt": "a", "image": "b.png"}', "line 1: 'image' is not read"),
        ('{"id": 1, "prompt": "a", "messages": []}', "line 1: messages is the whole conversation"),
        ('[{"id": 1}]', "one JSON list"),
        ('id,prompt\n1,"a\nb"\n2,cats, dogs\n', "line 4: a cell has no column name"),
        ('id,prompt\n1,"a\n2,b\n', "line 2: a quote is unclosed"),
        ("id;prompt;max_tokens\n1;a;1,000\n", "line 2: max-tokens takes a whole number from 1 up, not '1,000'"),
        ("id;prompt;max_tokens\n1;a;1.000\n", "line 2: .*'1.000'"),
        ("id,prompt,prompt\n1,a,b\n", "two columns named prompt"),
        ("name,question\n1,a\n", "columns named id"),
        ("id,prompt\n", "nothing in it"),
    ],
)
def test_a_fault_names_its_line(text, message, read):
    with pytest.raises(InputError, match=message):
        read(text)


def test_a_folder_or_a_glob_gives_a_row_for_each_file(tmp_path):
    (folder := tmp_path / "clips [1]" / "more").mkdir(parents=True)
    for name in ("v10.mp4", "v2.MOV", "more/bare", "notes.txt", "results.jsonl", ".hidden"):
        (folder.parent / name).touch()
    assert [row.id for row in read_rows([str(folder.parent)], DEFAULTS)] == ["more/bare", "v2.MOV", "v10.mp4"]
    assert [row.locations for row in read_rows([f"{tmp_path}/*/*.mp4"], DEFAULTS)] == [[str(folder.parent / "v10.mp4")]]


def test_the_shard_comes_from_the_array(monkeypatch):
    for name, value in {"ID": 5, "MIN": 1, "MAX": 7, "STEP": 2, "COUNT": 4}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    assert (which_shard(None), which_shard("0/3")) == ((2, 4), (0, 3))
    monkeypatch.setenv("SLURM_ARRAY_TASK_MAX", "9")
    with pytest.raises(InputError, match="not evenly spaced"):
        which_shard(None)
