"""Lists and transfers the files under a URL such as `gs://bucket/run`, by relative name."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from tpuexp.core import atomic
from tpuexp.core.errors import UserError, disk_full, first_line
from tpuexp.core.extras import install_command


@contextmanager
def opening_url(url: str) -> Iterator[None]:
    """Turn a failure to find or set up the URL's file system into a message for the user."""
    try:
        yield
    except Exception as error:  # each file system has errors of its own
        lines = [f"Cannot open {url}: {first_line(error)}"]
        if isinstance(error, ImportError) and url.startswith(("gs:", "gcs:")):
            lines.append(f"It needs the gcs extra: {install_command('gcs')}")
        raise UserError(*lines) from error


class Store:
    def __init__(self, url: str) -> None:
        import fsspec

        self.url = url.rstrip("/")
        self._has_folders = not atomic.is_object_store(url)
        with opening_url(url):
            self._fs, root = fsspec.url_to_fs(url)
        self._root = root.rstrip("/")

    def names(self, among: Collection[str]) -> list[str]:
        """Return the files at or under those top-level names."""
        with self._errors("read"):
            self._fs.invalidate_cache()
            try:
                listed = self._fs.ls(self._root, detail=True)
            except FileNotFoundError:
                return []
            paths: list[str] = []
            for item in listed:
                if self._relative(item["name"]).rstrip("/") in among:
                    is_folder = item["type"] == "directory"
                    paths += self._fs.find(item["name"]) if is_folder else [item["name"]]
        names = map(self._relative, paths)
        # An object's name may hold "..", which would lead out of the local folder.
        return sorted({name for name in names if not {"", ".", ".."} & set(name.split("/"))})

    def download(self, name: str, file: Path) -> None:
        with self._errors("read"):
            file.parent.mkdir(parents=True, exist_ok=True)
            self._fs.get_file(f"{self._root}/{name}", str(file))

    def upload(self, file: Path, name: str) -> None:
        with self._errors("write to"):
            atomic.upload(file, self._fs, f"{self._root}/{name}")

    def remove(self, name: str) -> None:
        """Remove a file, and any folders that this leaves empty."""
        with self._errors("write to"):
            if self._fs.exists(path := f"{self._root}/{name}"):
                self._fs.rm_file(path)
            if not self._has_folders:
                return
            for folder in PurePosixPath(name).parents[:-1]:
                if self._fs.exists(path := f"{self._root}/{folder}"):
                    if self._fs.ls(path):
                        break
                    self._fs.rmdir(path)

    def _relative(self, path: str) -> str:
        return path.removeprefix(f"{self._root}/")

    @contextmanager
    def _errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = "it does not exist" if isinstance(error, FileNotFoundError) else None
            raise disk_full(error) or UserError(
                f"Cannot {verb} {self.url}: {reason or first_line(error)}",
                "Check the URL, and that this machine's account has access to it.",
            ) from error
