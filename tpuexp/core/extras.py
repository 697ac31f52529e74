"""Words the command that installs an extra into the running Python environment."""

import json
import shlex
import sys


def install_command(extra: str) -> str:
    """Return the shell command that adds one of tpuexp's extras to the running environment.

    It works from any folder, however tpuexp was installed. The installer finds this version of
    tpuexp in the environment, so it fetches only the packages that the extra adds.
    """
    from importlib import metadata, util
    from urllib.parse import urlsplit
    from urllib.request import url2pathname

    installed = metadata.distribution("tpuexp")
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    if origin.get("dir_info", {}).get("editable"):  # its folder may have gained extras since
        wanted = ["-e", f"{url2pathname(urlsplit(origin['url']).path)}[{extra}]"]
    else:
        wanted = [f"tpuexp[{extra}]=={installed.version}"]
    if util.find_spec("pip"):
        installer = [sys.executable, "-m", "pip", "install"]
    elif (installed.read_text("INSTALLER") or "").strip() == "uv":
        installer = ["uv", "pip", "install", "--python", sys.executable]
    else:
        installer = ["pip", "--python", sys.executable, "install"]
    return shlex.join([*installer, *wanted])
