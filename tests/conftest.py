import os
import pathlib
import re
import sys

import hypothesis
import pytest

# Cloud clients probe metadata addresses unless told not to. Child processes inherit this.
os.environ.update(
    NO_GCE_CHECK="true",
    AWS_EC2_METADATA_DISABLED="true",
    GCSFS_NO_TELEMETRY="1",
    TF_CPP_MIN_LOG_LEVEL="3",
    JAX_PLATFORMS="cpu",
)


def _only_loopback(event, arguments):
    """A client that slips past the settings above fails here, before it looks anything up. Models come from the hub."""
    host = arguments[0] if event == "socket.getaddrinfo" else None
    if host and host not in ("localhost", "127.0.0.1", "::1") and not str(host).endswith(("huggingface.co", ".hf.co")):
        raise OSError(f"tests may not reach {host}")


sys.addaudithook(_only_loopback)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

_MARKED_SLOW = re.compile(r"^pytestmark = (.*|\[\s*)pytest\.mark\.slow", re.MULTILINE)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the tests that are marked slow")


def pytest_configure(config):
    if config.getoption("quick"):
        config.option.markexpr = "not install and not slurm and not slow"


def pytest_ignore_collect(collection_path, config):
    """A file that is marked slow as a whole is not even imported, since that may load a framework."""
    is_candidate = config.getoption("quick") and collection_path.match("test_*.py")
    if is_candidate and _MARKED_SLOW.search(collection_path.read_text()):
        return True
    return None


def pytest_collection_modifyitems(items):
    """Files with slow tests go first, so that parallel workers end together, on quick ones."""
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_files)


@pytest.fixture(scope="session")
def shared_data():
    """Real public files that may not be copied into this repository."""
    folder = pathlib.Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real sample files in ../shared/data are absent")
    return folder
