"""`mace-convert`: the flags of MACE's converter of 2018, in front of `build`."""

import argparse
import secrets
from pathlib import Path
from typing import Any

from streampack.cli.compatibility.mace_export import export
from streampack.cli.console import Console
from streampack.cli.examples import described
from streampack.cli.parser import Parser
from streampack.core.spelling import choose, nearest
from streampack.formats.mace import RUNTIMES

_DTYPES = {"dt_float": "f32", "dt_half": "f16"}
_BOOLEANS = dict.fromkeys(("yes", "true", "t", "y", "1"), True) | dict.fromkeys(
    ("no", "false", "f", "n", "0"), False
)


def _boolean(text: str) -> bool:
    if text.strip().lower() not in _BOOLEANS:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(_BOOLEANS)}")
    return _BOOLEANS[text.strip().lower()]


def _parser() -> Parser:
    example = "--input model.pb --output out/net.pb --input_node input --output_node softmax"
    summary = "Convert with the flags of MACE's converter of 2018."
    description = described("mace-convert", summary, {"A frozen graph for the cpu": example})
    parser = Parser(prog="streampack mace-convert", description=description)
    add = parser.add_argument
    add("--input", required=True, metavar="FILE", help="a frozen GraphDef")
    add("--output", required=True, metavar="FILE", help="the graph, or the model's C++ file")
    add("--runtime", default="cpu", metavar="|".join(RUNTIMES), help="default: cpu")
    add("--input_node", default="input_node", metavar="NAME", help="default: input_node")
    add("--output_node", default="softmax", metavar="NAME", help="default: softmax")
    add("--input_shape", default="", metavar="N,H,W,C")
    add("--data_type", default="DT_FLOAT", metavar="DT_FLOAT|DT_HALF", help="default: DT_FLOAT")
    add("--output_type", default="pb", metavar="pb|source", help="default: pb")
    add("--template", default="", metavar="FILE", help="render this for each source file, in modes 0 to 3")
    add("--model_tag", default="", metavar="NAME", help="default: model")
    add("--dsp_mode", type=int, metavar="N", help="stored as a net argument (default for the dsp: 0)")
    add("--embed_model_data", type=_boolean, default=True, metavar="BOOL", help="default: true")
    for flag in ("--obfuscate", "--winograd"):
        add(flag, type=_boolean, nargs="?", const=None, default=False, metavar="BOOL", help="default: false")
    return parser


def run(console: Console, words: list[str]) -> None:
    parser = _parser()
    flags, unknown = parser.parse_known_args(words)
    notes = [f"ignored {' '.join(unknown)}, as the converter of 2018 did"] if unknown else []
    notes += [
        f"{word} is no flag; did you mean {near}?"
        for word in unknown
        if word.startswith("-") and (near := nearest(word, parser.flags))
    ]
    notes += [
        f"--{name} without a value means false, as in 2018; write --{name} true"
        for name in ("obfuscate", "winograd")
        if getattr(flags, name) is None
    ]
    runtime = choose("--runtime", flags.runtime, RUNTIMES)
    is_source = choose("--output_type", flags.output_type, ("pb", "source")) == "source"
    dsp_mode = flags.dsp_mode or 0 if runtime == "dsp" else flags.dsp_mode
    options: dict[str, Any] = {
        "runtime": runtime,
        "input_node": flags.input_node + (f"={flags.input_shape}" if flags.input_shape else ""),
        "output_node": flags.output_node,
        "dtype": None if runtime == "dsp" else _DTYPES[choose("--data_type", flags.data_type, _DTYPES)],
        "winograd": 2 if flags.winograd and runtime == "gpu" else None,
        "obfuscate": secrets.token_hex() if flags.obfuscate and is_source else None,
        "tag": flags.model_tag or None if is_source else None,
        "net_arg": [] if dsp_mode is None else [f"dsp_mode={dsp_mode}"],
    }
    template = Path(flags.template) if flags.template and is_source else None
    notes += export(
        flags.input,
        flags.output,
        options,
        is_source=is_source,
        template=template,
        embeds=flags.embed_model_data,
        progress=console.progress,
    )
    for note in notes:
        console.say(note)
    console.result(None, [f"wrote {flags.output}"])
