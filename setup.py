"""Builds the optional C kernels. All else is in pyproject.toml."""

import sysconfig
from glob import glob

from setuptools import Extension, setup

# A free-threaded Python has no limited API.
IS_LIMITED = not sysconfig.get_config_var("Py_GIL_DISABLED")

setup(
    ext_modules=[
        Extension(
            "streampack.native._native",
            sorted(glob("streampack/native/*.c")),
            depends=sorted(glob("streampack/native/*.h")),
            define_macros=[("Py_LIMITED_API", "0x030B0000")] if IS_LIMITED else [],
            # A fused multiply-add rounds once where numpy rounds twice.
            extra_compile_args=["-std=gnu11", "-O2", "-g0", "-ffp-contract=off", "-fvisibility=hidden"],
            py_limited_api=IS_LIMITED,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if IS_LIMITED else {},
)
