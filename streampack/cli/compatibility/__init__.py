"""The commands that stand in for the scripts of other projects. Each is a module with a function `run`."""

COMPATIBILITY_COMMANDS = {
    "flappie": "print the C header of a flip-flop network for Flappie",
    "mace-convert": "the flags of MACE's converter of 2018",
}
