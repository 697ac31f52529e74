"""Tells whether a ZIP file, such as a checkpoint or a Keras model, is as it was written."""

import io
import zipfile


def is_intact(content: bytes) -> bool:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            # NumPy and Keras write no comments. A damaged length turns the later entries into one.
            has_lost_entries = any(entry.comment for entry in archive.infolist())
            return not has_lost_entries and archive.testzip() is None
    except MemoryError:
        raise
    except Exception:  # which error damage raises depends on where it is
        return False
