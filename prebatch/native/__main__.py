"""`python -m prebatch.native` builds the extension beside its source, unless it is up to date."""

import subprocess
import sys

from prebatch.native import build

if __name__ == "__main__":
    try:
        if not build.is_current():
            build.compile_to(build.LIBRARY)
    except subprocess.CalledProcessError:
        sys.exit("The kernels did not compile: see above. They need Python's headers (python3-dev on Debian).")
    except OSError as error:
        sys.exit(f"The kernels need a C compiler (`cc`, or set CC) and a folder that can be written: {error}")
    print(f"{build.LIBRARY} is up to date.")
