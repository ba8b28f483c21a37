"""Which folders other machines may have mounted too."""

import os
import re
import subprocess

_TABLE = "/proc/self/mounts"
_SHARED = re.compile(
    r"nfs|cifs|smb|afs|afp|webdav|9p|ceph|gluster|lustre|gpfs|beegfs|weka|ocfs|gfs|virtiofs|fuse(\.|$)"
)


def is_shared(folder: str) -> bool:
    path = os.path.join(os.path.realpath(folder), "")
    holders = [(point, kind) for point, kind in _mounts() if path.startswith(os.path.join(point, ""))]
    # Of mounts at one point the last covers the others.
    return bool(holders and _SHARED.match(max(reversed(holders), key=lambda mount: len(mount[0]))[1]))


def _mounts() -> list[tuple[str, str]]:
    """Each mount point, with its kind of file system."""
    if not os.path.exists(_TABLE):  # As on macOS.
        listed = subprocess.run(["/sbin/mount"], capture_output=True, check=False).stdout
        return re.findall(r" on (.+) \((\w+)", os.fsdecode(listed))
    with open(_TABLE, "rb") as table:
        lines = [os.fsdecode(line).split(" ") for line in table]
    return [(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), line[1]), line[2]) for line in lines]
