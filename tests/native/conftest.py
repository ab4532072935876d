import os

import pytest
from native_builds import EmulatedArm, load_extension

from streampack import native

# test_builds.py runs test_kernels.py again on the extensions that it compiles.
OTHER_BUILD = os.environ.get("STREAMPACK_TEST_EXTENSION")
EXTENSION = load_extension(OTHER_BUILD) if OTHER_BUILD else native.extension
INSTRUCTION_SETS = EXTENSION.instruction_sets() if EXTENSION else ["portable"]


@pytest.fixture
def extension(need_extension):
    yield EXTENSION
    native.why_inactive.cache_clear()


@pytest.fixture(scope="session")
def emulated_arm(tmp_path_factory, need_tool):
    need_tool(*EmulatedArm.TOOLS)
    arm = EmulatedArm(tmp_path_factory.mktemp("arm"))
    with arm.process:
        yield arm


@pytest.fixture(params=[*INSTRUCTION_SETS, pytest.param("emulated neon", marks=pytest.mark.slow)])
def kernels(request, extension):
    if request.param == "emulated neon":
        return request.getfixturevalue("emulated_arm")
    extension.use(request.param)
    return extension
