import errno
import os
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from farl_core import FarlError
from farl_core.protocol.decoding import Decoding
from farl_core.traces import Trace
from farl_core.traces.log import FileLog
from farl_core.traces.storage import claim_folder, read_document, to_line, write_document
from tests.support.disk import files_of_at_most


def trace(number, thought="A thought"):
    return Trace(question_id=f"q{number}", condition="clean", thought=thought)


@given(st.lists(st.text(), min_size=1, max_size=4), st.data())
def test_a_log_cut_at_any_byte_keeps_its_whole_traces(tmp_path_factory, thoughts, data):
    path = tmp_path_factory.mktemp("log") / "traces.jsonl"
    traces = [trace(number, thought) for number, thought in enumerate(thoughts)]
    with FileLog(path, writable=True) as log:
        for each in traces:
            log.add(each)
    kept = path.read_bytes()[: data.draw(st.integers(0, path.stat().st_size))]
    path.write_bytes(kept)

    with FileLog(path, writable=True) as log:
        lost = [each for each in traces if not log.of(each.question_id)]
        assert lost == traces[kept.count(b"\n") :]
        for each in lost:
            log.add(each)
            assert log.of(each.question_id) == {"clean": each}
    with FileLog(path) as log:
        assert [log.of(each.question_id)["clean"] for each in traces] == traces


def test_reads_and_writes_can_alternate(tmp_path):
    draw = random.Random(0)
    traces = [trace(number, "x" * draw.randrange(3000)) for number in range(200)]
    with FileLog(tmp_path / "log", writable=True) as log:
        for count, each in enumerate(traces, start=1):
            log.add(each)
            for earlier in draw.choices(traces[:count][-20:], k=3):
                assert log.of(earlier.question_id) == {"clean": earlier}


def test_a_full_disk_is_named_and_costs_only_the_trace_in_hand(tmp_path, monkeypatch):
    write = os.write

    def fill_up(descriptor, data):
        write(descriptor, data[:9])
        raise OSError(errno.ENOSPC, "No space left on device")

    with FileLog(tmp_path / "log", writable=True) as log, monkeypatch.context() as patch:
        log.add(trace(0))
        patch.setattr(os, "write", fill_up)
        with pytest.raises(FarlError, match=r"No space left.*same command"):
            log.add(trace(1))
    with FileLog(tmp_path / "log", writable=True) as log:
        assert (log.of("q0"), log.of("q1")) == ({"clean": trace(0)}, {})


@given(st.integers(0, 4), st.binary(min_size=1).map(lambda junk: b"\0" + junk.replace(b"\n", b"")))
def test_a_damaged_line_is_named_and_left_as_it_is(tmp_path_factory, lost, junk):
    path = tmp_path_factory.mktemp("log") / "traces.jsonl"
    lines = [to_line(trace(number)) for number in range(5)]
    lines[lost] = lines[lost][:30] + junk + b"\n"
    path.write_bytes(b"".join(lines))
    with pytest.raises(FarlError, match=rf"(?s)Line {lost + 1} of {path} is .*question q{lost} "):
        FileLog(path, writable=True)
    assert path.read_bytes() == b"".join(lines)


def test_a_file_that_does_not_fit_on_the_disk_leaves_the_old_one(tmp_path):
    write_document(tmp_path / "file", 1, {"max_tokens": 7})
    with files_of_at_most(100), pytest.raises(FarlError, match=r"Could not write .* make room"):
        write_document(tmp_path / "file", 1, {"text": "x" * 200})
    assert [each.name for each in tmp_path.iterdir()] == ["file"]
    assert read_document(tmp_path / "file", 1, Decoding).max_tokens == 7


def test_a_later_format_is_refused(tmp_path):
    write_document(tmp_path / "file", 2, {})
    with pytest.raises(FarlError, match=r"has format 2.*Upgrade"):
        read_document(tmp_path / "file", 1, Decoding)


def test_an_earlier_format_passes_through_each_migration_in_turn(tmp_path):
    write_document(tmp_path / "file", 1, {"budget": 7})
    migrations = {
        1: lambda stored: stored.update(max_tokens=stored.pop("budget")),
        2: lambda stored: stored.update(max_tokens=stored["max_tokens"] * 2),
    }
    assert read_document(tmp_path / "file", 3, Decoding, migrations) == Decoding(max_tokens=14)


def test_a_folder_is_claimed_by_one_at_a_time(tmp_path):
    with claim_folder(tmp_path, "marker"), pytest.raises(FarlError, match="in use"):
        claim_folder(tmp_path, "marker").__enter__()
    with claim_folder(tmp_path, "marker"):
        (tmp_path / "thesis.tex").touch()
    with pytest.raises(FarlError, match="holds something else"):
        claim_folder(tmp_path, "marker").__enter__()
