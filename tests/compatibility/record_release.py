"""Records what a release gives, for the tests in this folder to hold every later version to.

Install the release with its test dependencies, and name it by its commit or its version:

    python tests/compatibility/record_release.py 25d53e5

That writes `release-25d53e5/` beside this file, and the tests find every such folder by themselves. Check the
path that it prints: the release must be what `import streampack` gives. Add cases and commands below for what
is new in a release. Never record an old release's folder with newer code.

| File | |
|---|---|
| `sources.tar.xz` | the inputs. If it exists, it is used again; delete it to make them anew |
| `outputs.tar.xz` | the output folder of each case, without `.streampack/`, which holds paths |
| `cases.json` | each case's source and options, its tensors' values, keys and checksums, and its files |
| `interface.json` | the public names, keywords, flags, JSON fields and template variables |
"""

import argparse
import inspect
import io
import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import releases

import streampack


def case(source, previous=None, **options):
    return {"source": source, **({"previous": previous} if previous else {}), "options": options}


CASES = {
    "c": case("inline.onnx"),
    "c-incbin-f16": case("external.onnx", embed="incbin", dtype="f16", tag="net", align=256),
    "c-array-int8": case("inline.onnx", embed="array", dtype="int8"),
    "c-templates": case("inline.onnx", templates="templates", dtype="int8", embed="incbin"),
    "c-templates-array": case("inline.onnx", templates="templates", dtype="f16", embed="array"),
    "c-two-commits": case("retrained.onnx", previous="inline.onnx", dtype="f16"),
    "c-weights-of-mace": case("net.pb", weights_only=True),
    "pack-copy": case("mixed.safetensors", target="pack"),
    "pack-clamp": case("edges.safetensors", target="pack", dtype="f16", on_overflow="clamp"),
    "pack-inf": case("edges.safetensors", target="pack", dtype="f16", on_overflow="inf"),
    "pack-legacy-torch": case("legacy.pt", target="pack", dtype="bf16"),
    "pack-npy": case("array.npy", target="pack", dtype="int8"),
    "pack-npz": case("arrays.npz", target="pack", rule=["w*=f16"], exclude=["counts"]),
    "pack-zarr2": case("v2.zarr", target="pack", dtype="f16"),
    "onnx-bf16": case("external.onnx", target="onnx", dtype="bf16", rule=["second=keep"]),
    "onnx-compute-f16": case("inline.onnx", target="onnx", compute="f16"),
    "onnx-compute-f16-int8": case("inline.onnx", target="onnx", compute="f16", dtype="int8"),
    "onnx-obfuscated": case("inline.onnx", target="onnx", dtype="f16", obfuscate="a key"),
    "onnx-of-graphdef": case("frozen.pb", target="onnx", output_node=["logits"]),
    "safetensors": case("mixed.safetensors", target="safetensors"),
    "safetensors-of-torch": case("zip.pt", target="safetensors", subtree="state_dict", dtype="f16"),
    "safetensors-sharded": case("shards", target="safetensors", max_shard_size="4250"),
    "safetensors-int8": case("shards/model.safetensors.index.json", target="safetensors", dtype="int8"),
    "safetensors-two-commits": case("retrained.onnx", previous="inline.onnx", target="safetensors"),
    "zarr": case("v3.zarr", target="zarr"),
    "mace-cpu": case("frozen.pb", target="mace", text_dump=True, net_arg=["version=3"]),
    "mace-gpu": case("frozen.pb", target="mace", runtime="gpu", dtype="f16", winograd=4),
    "mace-uint8": case("frozen.pb", target="mace", ranges="ranges.txt"),
    "mace-truncated": case("frozen.pb", target="mace", dtype="bf16", truncate_bf16=True),
    "mace-repacked": case("net.pb", target="mace", dtype="f16"),
    "mace-cpp": case("inline.onnx", target="mace-cpp", embed="array", obfuscate="a key"),
    "barracuda-f32": case("frozen.pb", target="barracuda"),
    "barracuda-f16": case("inline.onnx", target="barracuda", dtype="f16"),
    "barracuda-narrowed": case("net.nn", target="barracuda", dtype="f16"),
    "flappie": case("sloika.pkl", target="flappie", id="r941", scale=True),
}

# Between them, these fill every nested record and every optional field.
JSON_COMMANDS = [
    "build sources/inline.onnx -o out --dtype int8",
    "build sources/retrained.onnx -o out --dtype int8 --incremental --explain --report report.html",
    "inspect out",
    "inspect sources/zip.pt",
    "verify out --source sources/inline.onnx",
    "diff sources/inline.onnx sources/retrained.onnx",
    "compact out",
]
COMMANDS = ("build", "inspect", "verify", "diff", "compact", "mace-convert", "flappie")
PACK_PROTOCOLS = ("__getitem__", "__contains__", "__iter__", "__len__", "__enter__", "__exit__")


def write_archive(folder, path):
    """Equal files give an equal archive: it holds no times, owners or modes of this machine."""
    with tarfile.open(path, "w:xz", format=tarfile.GNU_FORMAT) as archive:
        for file in sorted(folder.rglob("*")):
            member = tarfile.TarInfo(file.relative_to(folder).as_posix())
            if file.is_symlink():
                member.type, member.linkname = tarfile.SYMTYPE, os.readlink(file)
                archive.addfile(member)
            elif file.is_file():
                content = file.read_bytes()
                assert os.fsencode(folder.parent) not in content, f"{member.name} holds a path"
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def to_json(value, indent="", used=0):
    """Whatever fits a line gets one, so that a tensor or a parameter reads as a row."""
    line, inner = json.dumps(value), indent + " "
    if used + len(line) <= 150 or not isinstance(value, dict | list):
        return line
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + to_json(item, inner) for item in value) + f"\n{indent}]"
    rows = (f"{inner}{json.dumps(name)}: {to_json(item, inner, len(name))}" for name, item in value.items())
    return "{\n" + ",\n".join(rows) + f"\n{indent}}}"


def record_case(case, sources, out):
    releases.build(case, sources, out)
    shutil.rmtree(out / ".streampack")
    record = case | {
        "source_checksum": streampack.inspect(out).source_checksum,
        "values": releases.values(out),
        "hashes": releases.hashes(out),
        "files": releases.generated_files(out, case),
    }
    with tempfile.TemporaryDirectory() as temporary:
        copy = shutil.copytree(out, Path(temporary, "out"), symlinks=True)
        streampack.compact(copy)
        if (compacted := releases.generated_files(copy, case)) != record["files"]:
            record["compacted files"] = compacted
    return record


def record_interface(folder):
    public = {name: getattr(streampack, name) for name in streampack.__all__}
    functions = {name: item for name, item in public.items() if inspect.isfunction(item)}
    methods = {f"Pack.{name}": item for name, item in inspect.getmembers(streampack.Pack, callable)}
    functions |= {"Pack": streampack.Pack} | {
        name: item for name, item in methods.items() if "._" not in name
    }
    flags = {name: releases.flags(name) for name in ("streampack", *(f"streampack {c}" for c in COMMANDS))}
    keywords = [flag[2:].replace("-", "_") for flag in flags["streampack build"] if flag.startswith("--")]
    return {
        "names": sorted(public),
        "signatures": {name: releases.parameters(function) for name, function in functions.items()},
        "protocols of Pack": [name for name in PACK_PROTOCOLS if hasattr(streampack.Pack, name)],
        "bases": {
            name: releases.public_bases(item) for name, item in public.items() if inspect.isclass(item)
        },
        "keywords": {
            function: [
                word for word in keywords if word != "output" and releases.accepts(function, word, folder)
            ]
            for function in ("build", "watch")
        },
        "flags": flags,
        "json": releases.json_results(JSON_COMMANDS, folder),
        "template variables": {
            name: releases.printed_variables(folder / "outputs" / name)
            for name, case in CASES.items()
            if "templates" in case["options"]
        },
    }


def record(release, folder):
    release.folder.mkdir(exist_ok=True)
    if not (release.folder / "sources.tar.xz").exists():
        # The helpers of the other tests are imported by their bare names.
        sys.path.append(str(releases.HERE.parent))
        import release_sources

        release_sources.write(folder / "made")
        write_archive(folder / "made", release.folder / "sources.tar.xz")
    sources = release.unpack("sources", folder)
    cases = {name: record_case(case, sources, folder / "outputs" / name) for name, case in CASES.items()}
    write_archive(folder / "outputs", release.folder / "outputs.tar.xz")
    shutil.copytree(Path(streampack.__file__).parent / "formats/c/templates", folder / "c/templates/c")
    shutil.copy(releases.HERE.parent / "helpers/programs/dump.c", folder / "c")
    write_archive(folder / "c", release.folder / "c.tar.xz")
    (release.folder / "cases.json").write_text(to_json(cases) + "\n")
    (release.folder / "interface.json").write_text(to_json(record_interface(folder)) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Record what the installed release of streampack gives.")
    parser.add_argument("name", help="the release's commit or version")
    name = parser.parse_args().name
    print(f"recording {Path(streampack.__file__).parent} as {name}")
    with tempfile.TemporaryDirectory() as temporary:
        record(releases.Release(releases.HERE / f"release-{name}"), Path(temporary))
