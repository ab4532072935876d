"""The examples that each command's --help starts with. The formats add their own to those of `build`."""

from collections.abc import Mapping

# For each command, what an example does, and the words after the command's name.
EXAMPLES = {
    "build": {
        "Merge each LoRA checkpoint as a trainer saves it": "base --lora 'run/checkpoint-*' -o out --watch",
        "Say what a build would convert, and why": "model -o out --incremental --dry-run --explain",
    },
    "inspect": {
        "The tensors, inputs, outputs and ops of a model": "model",
        "The same as JSON, for a model that is not downloaded": "hf://OWNER/NAME --json",
    },
    "verify": {
        "Check that an output is whole": "out",
        "Also check that it holds what this source converts to": "out --source model",
        "Also run both, and print the error of each output": "out --source model --run",
    },
    "diff": {
        "What has changed since the last build": "out model",
        "How far each tensor has moved": "run/checkpoint-100 run/checkpoint-200 --values",
    },
    "compact": {"Free the space that replaced tensors still take": "out"},
    "delta": {"Write the update from one build to the next": "v1 v2 -o v1-to-v2.delta"},
    "apply": {"Update a copy of v1": "v1-to-v2.delta installed"},
}


def described(command: str, summary: str, examples: Mapping[str, str]) -> str:
    lines = (f"  # {job}\n  streampack {command} {words}" for job, words in examples.items())
    return "\n".join([summary, "", "examples:", *lines])
