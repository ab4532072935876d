import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from support import cli, files, layers, mlp, random, save, save_model

import streampack


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.rows, self._cell = [], [], None
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "tr":
            self.rows.append([])
        elif tag == "td":
            self._cell = ""

    def handle_data(self, text):
        if self._cell is not None:
            self._cell += text

    def handle_endtag(self, tag):
        if tag == "td":
            self.rows[-1].append(self._cell)
            self._cell = None


@pytest.fixture
def build(tmp_path, out):
    def report(weights, **options):
        source = save(tmp_path / "m", weights) if weights else tmp_path / "m"
        return streampack.build(source, out, report=tmp_path / "r.html", incremental=True, **options)

    return report


def by_name(report):
    return {tensor.name: tensor for tensor in report.statistics.tensors}


@pytest.mark.parametrize("dtype", ["keep", "f16", "bf16", "int8"])
def test_the_figures_are_those_of_the_stored_values(build, out, dtype):
    weight = random(0, 900, 1000) * np.exp(6 * random(1, 900, 1000)).clip(0, 1000)
    (found,) = by_name(build({"w": weight}, dtype=dtype, max_memory="1M")).values()
    with streampack.open(out) as pack:
        kept = pack["w"].astype(np.float32) * (pack["w.scale"][:, None] if dtype == "int8" else 1)
        assert found.nbytes == sum(array.nbytes for array in pack.values())
    error = np.linalg.norm(kept.astype(float) - weight) / np.linalg.norm(weight.astype(float))
    assert found.relative_error == pytest.approx(error, rel=1e-9)
    assert (found.minimum, found.maximum, found.source_nbytes) == (weight.min(), weight.max(), weight.nbytes)
    assert (found.flushed, found.clamped) == (np.count_nonzero(kept == 0), 0)
    assert (found.flushed > 0) == (dtype in ("f16", "int8"))
    shutil.rmtree(out)
    assert by_name(build(None, dtype=dtype)) == {"w": found}


def test_odd_values(tmp_path, out):
    weights = {
        "w": np.float32([1e6, -1e6, 65510, 1e-10, 0, np.nan, -np.inf]),
        "vast": np.float64([1e300]),
        "ids": np.int64([3, -4]),
        "empty": np.zeros(0, np.float32),
        "complex": np.complex64([1j]),
    }

    def figures(policy):
        options = "--dtype", "f16", "--on-overflow", policy, "--report", tmp_path / "r.html", "--json"
        printed = cli("build", save(tmp_path / "m", weights), "-o", out, *options).stdout
        return {
            row["name"]: row
            for row in json.loads(printed, parse_constant=pytest.fail)["statistics"]["tensors"]
        }

    clamped, infinite = figures("clamp"), figures("inf")
    fields = "minimum", "maximum", "clamped", "overflowed", "flushed", "not_finite"
    assert [clamped["w"][field] for field in fields] == [-1e6, 1e6, 2, 0, 1, 2]
    assert [infinite["w"][field] for field in fields] == [-1e6, 1e6, 0, 2, 1, 2]
    assert (infinite["w"]["relative_error"], clamped["vast"]["relative_error"]) == (None, 1)
    assert [clamped[name]["minimum"] for name in ("ids", "empty", "complex")] == [-4, None, None]


def test_statistics_are_taken_once_and_only_when_asked_for(build, tmp_path, out):
    weights = layers(4)
    assert (
        streampack.build(save(tmp_path / "m", weights), out, dtype="f16", incremental=True).statistics is None
    )
    late = build(None, dtype="f16")
    assert (late.converted, late.bytes_read, late.files_written) == (0, 4 * 6400, ["model.manifest"])
    (tmp_path / "r.html").unlink()
    again = build(None, dtype="f16")
    assert (again.bytes_read, again.stale, by_name(again)) == (0, False, by_name(late))
    assert (tmp_path / "r.html").exists()

    changed = build(weights | {"w1": random(9, 40, 40)}, dtype="f16").statistics
    assert [extent.state for extent in changed.extents] == ["live", "dead", "live", "live", "new"]
    assert (changed.live_bytes, changed.new_bytes, changed.dead_bytes) == (12800, 3200, 3200)
    streampack.compact(out)
    compacted = build(None, dtype="f16")
    assert (compacted.bytes_read, compacted.statistics.tensors) == (0, changed.tensors)


def test_a_dry_run_gives_the_figures_and_writes_nothing(build, tmp_path, out):
    assert by_name(build(layers(1), dtype="int8", dry_run=True))["w0"].relative_error > 1e-3
    assert sorted(os.listdir(tmp_path)) == ["m"]


def test_it_overwrites_no_other_file(tmp_path, out):
    source = save(tmp_path / "m", layers(1))
    streampack.build(source, out)
    before = files(out), source.read_bytes()
    for path in (source, out / "model.h", tmp_path, tmp_path / "missing/r.html"):
        with pytest.raises(streampack.OutputError, match="report"):
            streampack.build(source, out, report=path, dtype="f16")
    assert (files(out), source.read_bytes()) == before


HOSTILE = ["<script>document.title='ran'</script>", '"><img src=x>', "</title></svg>", "&amp; {{ 7 }} é"]


def test_the_page_stands_alone_and_names_stay_text(build, tmp_path):
    build({name: random(index, 40, 40) for index, name in enumerate(HOSTILE)}, dtype="f16", rule="<s*=int8")
    page = Page((tmp_path / "r.html").read_text())
    assert sorted(row[0] for row in page.rows[1:]) == sorted(HOSTILE)
    assert page.rows[1][:4] == [HOSTILE[0], "40×40", "float32", "int8"]  # noqa: RUF001
    tags = [tag for tag, _ in page.tags]
    assert (tags.count("script"), tags.count("circle"), tags.count("img")) == (1, 4, 0)
    assert not any({"src", "href"} & set(attributes) for _, attributes in page.tags)


def test_the_nodes_of_a_graph_have_a_column_and_stay_text(tmp_path, out):
    model = mlp(layers(len(HOSTILE) + 1))
    for node, name in zip(model.graph.node[1:], HOSTILE, strict=True):
        node.name, node.input[1] = name, "w1"
    streampack.build(save_model(tmp_path / "m", model), out, report=tmp_path / "r.html")
    page = Page((tmp_path / "r.html").read_text())
    cells = {row[0]: row[1] for row in page.rows[1:]}
    assert (cells["w0"], cells["w2"]) == ("h0", "")
    assert cells["w1"] == "\n".join(HOSTILE[:3]) + "1 more" + HOSTILE[3]
    assert [tag for tag, _ in page.tags].count("script") == 1


def test_the_table_sorts_and_filters_in_a_browser(build, tmp_path, need_tool):
    need_tool("chromium")
    build(
        {f"w{index}": random(index, index + 1) for index in range(400)} | {HOSTILE[0]: random(0, 1)},
        dtype="f16",
    )

    def names_after(script):
        (tmp_path / "driven.html").write_text(
            (tmp_path / "r.html").read_text() + f"<script>{script}</script>"
        )
        flags = (
            "--headless --disable-gpu --disable-background-networking --disable-component-update --dump-dom"
        )
        command = [
            "chromium",
            *flags.split(),
            *["--no-sandbox"] * (os.geteuid() == 0),
            f"--user-data-dir={tmp_path}/p",
        ]
        text = subprocess.run(
            [*command, (tmp_path / "driven.html").as_uri()], capture_output=True, text=True, timeout=120
        ).stdout
        assert "<title>m: streampack report</title>" in text
        return [row[0] for row in Page(text).rows[1:]]

    assert names_after("headers[4].click()") == [f"w{index}" for index in range(399, 99, -1)]
    assert names_after("headers[0].click(); more.click()") == [
        HOSTILE[0],
        *(f"w{index}" for index in range(400)),
    ]
    typed = "filter.value = 'W399'; filter.dispatchEvent(new Event('input'))"
    assert names_after(typed) == ["w399"]

    model = mlp({"wide": random(0, 4, 9), "narrow": random(1, 9, 1), "square": random(2, 1, 1)})
    model.graph.node[1].name, model.graph.node[2].name = "/a/W399", "/b/W399"
    streampack.build(save_model(tmp_path / "m", model), tmp_path / "graph", report=tmp_path / "r.html")
    assert names_after(f"{typed}; headers[5].click(); headers[5].click()") == ["square", "narrow"]
