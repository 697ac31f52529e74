"""Parses ISO 8601 dates with TensorFlow's ops, for a SavedModel."""

from __future__ import annotations

from ...lazy import tf

_DAY = 86_400
_TIME = r"([01]\d|2[0-3]):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?"
_ISO = rf"(\d{{4}})-(0[1-9]|1[0-2])-(\d\d)(?:[T ]{_TIME} ?(?:Z|([+-])(\d\d):?(\d\d)?)?)?"


def date_parts(texts: tf.Tensor) -> tf.Tensor:
    """Return what `Date.store` keeps: seconds since 1970, the elapsed share of the month, and 1."""
    is_known = texts != ""
    is_iso = tf.strings.regex_full_match(texts, _ISO)
    dates = tf.where(is_iso, texts, "1970-01-01")

    def number(template: str) -> tf.Tensor:
        return tf.strings.to_number(tf.strings.regex_replace(dates, _ISO, template), tf.float64)

    month, day = 12 * number(r"\1") + number(r"\2") - 1, number(r"\3")
    is_valid = is_iso & (day >= 1) & (day <= _start_of(month + 1) - _start_of(month))
    wrong = tf.boolean_mask(texts, is_known & ~is_valid)
    check = tf.debugging.Assert(tf.size(wrong) == 0, ["Not a date such as 2025-12-31:", wrong])
    minutes = 60 * (number(r"0\4") - number(r"\70\8")) + number(r"0\5") - number(r"\70\9")
    with tf.control_dependencies([check]):
        seconds = _DAY * (_start_of(month) + day - 1) + 60 * minutes + number(r"0\6")
    days = seconds // _DAY  # In UTC, this may be in the month before or after.
    month += tf.cast(days >= _start_of(month + 1), tf.float64)
    month -= tf.cast(days < _start_of(month), tf.float64)
    share = (days - _start_of(month)) / (_start_of(month + 1) - _start_of(month))
    return tf.stack([seconds, share, tf.cast(is_known, tf.float64)], axis=1)


def _start_of(month: tf.Tensor) -> tf.Tensor:
    """Return the first day of a month since the year 0, in days since 1970."""
    year, since_march = (month - 2) // 12, (month - 2) % 12  # Leap days then come last.
    leap_days = year // 4 - year // 100 + year // 400
    return 365 * year + leap_days + (153 * since_march + 2) // 5 - 719_468
