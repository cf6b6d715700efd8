import itertools
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from edgenet.bundle.manifest import open_bundle
from edgenet.errors import InputError
from edgenet.fabric.wire.experiments import Feed
from edgenet.release import DEMO_BUNDLE
from edgenet.research.lab.feeds.schedule import Schedule
from edgenet.research.lab.feeds.traces import arrival_times, read_trace, write_trace


@pytest.fixture
def trace(tmp_path):
    def save(text):
        (tmp_path / "trace.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "trace.csv"

    return save


def schedule(sources=("cam1",), **feed):
    return Schedule(Feed(**feed), open_bundle(DEMO_BUNDLE).manifest, sources)


def test_poisson_gaps_are_exponential():
    gaps = np.diff(list(itertools.islice(arrival_times(50, "poisson", seed=1), 20_000)))
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.02, 0.02), rel=0.03)


def test_a_written_trace_gives_the_run_of_its_rate_and_seed(tmp_path):
    with (tmp_path / "t.csv").open("w") as file:
        write_trace(file, itertools.islice(arrival_times(20, "poisson", seed=3), 50))
    from_file = list(schedule(trace=str(tmp_path / "t.csv"), seed=3))
    assert from_file == list(schedule(rate=20, count=50, seed=3))
    assert from_file != list(schedule(rate=20, count=50, seed=4))


def test_the_rate_is_for_each_source_and_the_count_for_all():
    arrivals = list(schedule(["a", "b"], rate=10, arrivals="fixed", count=40))
    assert Counter(arrival.node for arrival in arrivals) == {"a": 20, "b": 20}
    assert arrivals[-1].time_s == 1.9


def test_by_default_each_picture_goes_once_with_no_schedule():
    arrivals = list(schedule())
    assert len({arrival.name for arrival in arrivals}) == len(arrivals) == 1000
    assert {arrival.time_s for arrival in arrivals} == {None}


@pytest.mark.parametrize(
    "text",
    [
        "time_s,node\n0,a\n0.5,b\n1200.25,a\n",
        "\ufeffTIME_S , Node\r\n0, a\r\n\r\n0.5, b\r\n,\r\n1200.25, a",
        "sep=;\nArrivals at the gate;\n;\nnode;Time (s)\na;0\nb;0,5\na;1200,25\n",
        'time_s\tnode\tnote\r0\ta\tx\r0.5\tb\t\r"1200.25"\ta\t\r',
        "# made by hand\ntime_s  node\n0 a\n.5   b\n1.20025e3 a\n",
        "time_s,node\n2026-03-01T09:59:59Z,a\n2026-03-01 10:59:59.5+01:00,b\n2026-03-01T10:19:59.25Z,a\n",
        "Each time_s is in seconds\ntime_s node note\n0 a x\n0,5 b\n1200,25 a\n",
        "time_s,node\n1772359199,a\n1772359199.5,b\n1772360399.25,a\n",
    ],
)
def test_a_trace_as_people_save_it(trace, text):
    assert [(row.time_s, row.node) for row in read_trace(trace(text))] == [(0, "a"), (0.5, "b"), (1200.25, "a")]


def test_one_column_with_decimal_commas(trace):
    assert [row.time_s for row in read_trace(trace("time_s\n0,5\n1,25\n"))] == [0.5, 1.25]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0.1\n0.2\n", "has no time_s column"),
        ("time_s\n", "no arrivals"),
        ("time_s\n2\n1\n", "line 3 .* never go back"),
        ("time_s\n-1\n", "line 2 .* start at 0"),
        ("time_s\nnan\n", "must be seconds"),
        ("time_s\n0\n#DIV/0!\n", "line 3 .* must be seconds"),
        ("time_s\n03/01/2026 10:00\n", "ISO 8601"),
        ("time_s;node\n1.200,25;cam1\n", "line 2 .* no thousands separator"),
        ("time_s\n0.5\n1,200\n", "Use one mark"),
        ("time_s,node\n0,5,cam1\n", "more cells than the header"),
        ("time_s,nodes\n0,cam1\n", "Did you mean node"),
        ("time_s,node\n0,cam2\n", "line 2 names cam2, which is not a source. Did you mean cam1?"),
        ("time_s,input\n0,nothing.png\n", "not a picture in"),
        ("time_s\n0\n".encode("utf-16"), "not UTF-8"),
        ("time_s\n" + "1" * 100_000, "longer than the limit"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_trace_is_refused_before_the_run(trace, text, message):
    with pytest.raises(InputError, match=message):
        schedule(trace=str(trace(text)))


def test_a_trace_names_pictures_and_sources_in_any_spelling(trace):
    name = schedule().inputs.names[0]
    windows = name.upper().replace("/", "\\")
    path = trace(f"time_s,input,node\n0,{windows},B\n1,,\n2,,\n")
    arrivals = list(schedule(["a", "b"], trace=str(path)))
    assert (arrivals[0].name, [arrival.node for arrival in arrivals]) == (name, ["b", "a", "b"])


def test_a_long_trace_streams(trace):
    path = trace("time_s\n" + "".join(f"{index}\n" for index in range(20_000)))
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_trace(path)) == 20_000
        assert tracemalloc.get_traced_memory()[1] < 300_000
    finally:
        tracemalloc.stop()
