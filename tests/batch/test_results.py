import json
from contextlib import closing

import pytest

from tpinfer.batch.results import ResultsFile
from tpinfer.batch.rows import Defaults, read_rows
from tpinfer.errors import InputError
from tpinfer.options import RequestOptions

MODEL = {"model": "m", "weights": "abc", "dtype": "float32"}
#: As format version 1 wrote it. Every later release must resume from this.
VERSION_1 = (
    '{"id": "a", "text": "é", "format_version": 1, "made_from": {"settings": {"model": "m", "weights": "abc", '
    '"dtype": "float32", "seed": 1}, "row": "c016dc7ada155359", "media_bytes": [3]}}\n'
)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "p.png").write_text("abc")
    return tmp_path / "out.jsonl"


def rows_beside(path, text="id,prompt,media\na,Hi,p.png\nb,Ho,\nc,Hu,\n", seed=1):
    path.with_name("in.csv").write_text(text)
    return read_rows([str(path.with_name("in.csv"))], Defaults(None, None, RequestOptions(seed=seed)))


def resume(path, rows, model=MODEL, outcomes=None):
    with closing(ResultsFile(path)) as results:
        left = results.resume(rows, model)
        for row, outcome in zip(left, outcomes or ()):
            results.append(row, outcome)
    return [row.id for row in left]


def test_format_version_1_is_written_and_resumed(path):
    resume(path, rows_beside(path), outcomes=[{"text": "é"}])
    assert path.read_text() == VERSION_1
    assert resume(path, rows_beside(path), MODEL | {"model": "moved"}) == ["b", "c"]


def test_a_file_cut_at_any_byte_resumes_to_one_answer_for_each_row(path):
    rows, answers = rows_beside(path), [{"text": "é"}] * 3
    resume(path, rows, outcomes=[answers[0], {"error": "bad"}, answers[0]])
    whole = path.read_bytes()
    for cut in [*range(12), *range(12, len(whole) + 1, 7), len(whole) - 1]:
        path.write_bytes(whole[:cut])
        resume(path, rows, outcomes=answers)
        records = [json.loads(line) for line in path.read_text().splitlines()]
        assert sorted(record["id"] for record in records) == ["a", "b", "c"] and all(
            "text" in record for record in records
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: (rows_beside(path), MODEL | {"weights": "xyz"}), "another model"),
        (lambda path: (rows_beside(path), MODEL | {"dtype": "float16"}), "dtype was float32 and is now float16"),
        (lambda path: (rows_beside(path, seed=None), MODEL), "seed was 1 and is now unset"),
        (lambda path: (rows_beside(path, "id,prompt,media\na,Changed,p.png\n"), MODEL), "has since changed"),
        (lambda path: path.with_name("p.png").write_text("longer") and (rows_beside(path), MODEL), "media file"),
    ],
)
def test_other_answers_are_never_mixed_in(change, message, path):
    path.write_text(VERSION_1 + '{"id": "b", "te')
    with pytest.raises(InputError, match=f"line 1: the answer to 'a'.*{message}"):
        resume(path, *change(path))
    assert path.read_text() == VERSION_1 + '{"id": "b", "te'


@pytest.mark.parametrize(
    "text", ["My notes", '{"id": "a", "prompt": "Hi"}', "junk\n" + VERSION_1, VERSION_1.replace('n": 1', 'n": 2')]
)
def test_a_file_that_is_not_ours_is_left_alone(text, path):
    path.write_text(text)
    with pytest.raises(InputError, match="line 1"):
        resume(path, rows_beside(path))
    assert path.read_text() == text


def test_a_second_writer_is_refused_even_after_the_file_has_been_mended(path):
    path.write_text(VERSION_1 + '{"id')
    with closing(ResultsFile(path)) as first:
        first.resume(rows_beside(path), MODEL)
        with pytest.raises(InputError, match="another job is writing"):
            ResultsFile(path)
