"""A small file may hold a huge image, which must be in memory only once."""

import subprocess
import sys

import pytest
from PIL import Image

from commands import COMMAND
from samples import class_folders, images, save

_PEAK_MB = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1000)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the peak is in kilobytes only on Linux")
def test_a_huge_transparent_png_is_not_copied(default_allocator):
    side = 8000  # which is 256 MB when it is decoded
    save(class_folders("photos", 3) / "red/huge.png", Image.new("RGBA", (side, side)), "PNG")
    command = [sys.executable, "-c", _PEAK_MB, *COMMAND, "prepare", *images("photos")]
    assert float(subprocess.check_output(command)) < 256 + 350
