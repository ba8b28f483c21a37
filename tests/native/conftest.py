from tests.native.ways import each_way, kernels  # noqa: F401
