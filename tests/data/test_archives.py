import io
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest

from tpuexp import UserError, open_location

from commands import prepared
from samples import images, snapshot


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_an_archive_gives_what_its_folder_does_and_unpacks_once(photos, kind):
    Path("given").mkdir()
    archive = shutil.make_archive("given/all", kind, base_dir="photos")
    before = snapshot("given")
    data = prepared(*images(archive))
    assert data.examples == prepared(*images(photos)).examples
    assert data.features.outputs["label"].classes == ["blue", "green", "red"]
    unpacked = snapshot(open_location(archive))
    assert snapshot(open_location(archive)) == unpacked
    assert snapshot("given") == before


def test_zip_names_from_macos_and_windows():
    with zipfile.ZipFile("all.zip", "w") as archive:
        archive.writestr("XXX/a.jpg", "a")
        archive.writestr("windows\\b.jpg", "b")
    unflagged = Path("all.zip").read_bytes().replace(b"XXX", "花".encode())
    Path("all.zip").write_bytes(unflagged)
    folder = open_location("all.zip")
    assert (folder / "花/a.jpg").read_text() == "a"
    assert (folder / "windows/b.jpg").read_text() == "b"


def tar_of(*members):
    with tarfile.open("all.tar", "w") as archive:
        for name, link in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = (
                (tarfile.SYMTYPE, link) if link else (tarfile.REGTYPE, "")
            )
            member.size = 0 if link else 1
            archive.addfile(member, io.BytesIO(b"x"))
    return "all.tar"


@pytest.mark.parametrize(
    "members",
    [[("../../escaped", None)], [("a/../../escaped", None)], [("a", ".."), ("a/escaped", None)]],
)
def test_nothing_lands_outside_and_nothing_half_unpacked_stays(own_cache, members):
    with pytest.raises(UserError, match="outside"):
        open_location(tar_of(("fine", None), *members))
    assert not [p for p in own_cache.rglob("*") if p.name in ("escaped", "fine")]


def test_a_link_inside_the_archive_stays_a_link():
    folder = open_location(tar_of(("a/one", None), ("b/two", "../a/one")))
    assert (folder / "b/two").read_text() == "x" and (folder / "b/two").is_symlink()


def test_a_zip_member_named_outside_the_archive_lands_inside(own_cache):
    with zipfile.ZipFile("all.zip", "w") as archive:
        archive.writestr("..\\../escaped", "x")
    folder = open_location("all.zip")
    assert list(own_cache.rglob("escaped")) == [folder / "escaped"]


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_a_cut_archive_is_named(photos, kind):
    archive = Path(shutil.make_archive("all", kind, base_dir="photos"))
    archive.write_bytes(archive.read_bytes()[:5000])
    with pytest.raises(UserError, match="Cannot unpack"):
        open_location(archive)


def test_a_misspelt_path_gets_the_nearest(photos):
    with pytest.raises(UserError, match=f"Did you mean {photos}"):
        open_location("photso")
