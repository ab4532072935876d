"""Draws docs/performance.svg from the figures in docs/performance.md."""

import re
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).resolve().parents[2] / "docs"
OURS = {"full build from safetensors", "full build from ONNX", "one tensor changed"}
OTHERS = {
    "the I/O baseline",
    "cp + sync",
    "safetensors + torch",
    "streaming onnx-ir script",
    "onnxruntime's float16 converter",
}
ROW = re.compile(r"^\| (.+?) \| [\d.]+ \| ([\d.]+) \| (\d+) \|$", re.MULTILINE)


def main() -> None:
    text = (DOCS / "performance.md").read_text()
    section = text.partition("\n## Conversion\n")[2].partition("\n## ")[0]
    rows = [(float(seconds), int(memory), title) for title, seconds, memory in ROW.findall(section)]
    *columns, titles = zip(*sorted(row for row in rows if row[2] in OURS | OTHERS), strict=True)
    labels = [f"streampack: {title}" if title in OURS else title for title in titles]

    # Text stays text, and the same figures give the same file.
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "streampack"})
    figure, panels = pyplot.subplots(1, 2, sharey=True, figsize=(10, 3.4), layout="constrained")
    headings = ("Median time, s", "{:.2f}"), ("Peak memory, MiB", "{:,.0f}")
    for panel, values, (heading, form) in zip(panels, columns, headings, strict=True):
        bars = panel.barh(
            labels, values, color=["#1f6fb2" if title in OURS else "#a6a6a6" for title in titles]
        )
        panel.bar_label(bars, fmt=form, padding=3)
        panel.set(title=heading, xticks=[], xlim=(0, 1.2 * max(values)))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.suptitle("2 GiB of f32 to f16, synced")
    figure.savefig(DOCS / "performance.svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))


if __name__ == "__main__":
    main()
