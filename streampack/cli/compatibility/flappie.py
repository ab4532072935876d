"""`flappie`: print the header, as Flappie's own script does."""

from pathlib import Path
from tempfile import TemporaryDirectory

from streampack.cli.compatibility import COMPATIBILITY_COMMANDS
from streampack.cli.console import Console
from streampack.cli.examples import described
from streampack.cli.parser import Parser, add_options
from streampack.commands.build import build
from streampack.formats.flappie import FORMAT


def run(console: Console, words: list[str]) -> None:
    examples = {"The header of a Sloika network": "--id r941native5mC model.pkl > model.h"}
    description = described("flappie", COMPATIBILITY_COMMANDS["flappie"], examples)
    parser = Parser(prog="streampack flappie", description=description, allow_abbrev=False)
    parser.add_argument("model", metavar="MODEL", help="a Sloika pickle")
    parser.add_argument("--quiet", action="store_true", help="print only the header, and errors")
    add_options(parser.add_argument, FORMAT.writing_options)
    parser.refuse_unknown_flags(words, {})
    options = vars(parser.parse_args(words))
    console.quiet = options.pop("quiet")
    # Nothing is printed until all of it is known to be good.
    with TemporaryDirectory(prefix="streampack-") as folder:
        report = build(options.pop("model"), folder, progress=console.progress, target=FORMAT.name, **options)
        console.result(report, [])
        console.copy(Path(folder, "model.h"))
