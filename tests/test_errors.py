import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpuexp.core.errors import split_password


@given(st.sampled_from(["me", "me@corp", ""]), st.text("a1@:/?# &=%\n").map("x".__add__))
def test_any_password_is_split_off(user, password):
    url = f"postgresql://{user}:{password}@host:5432/db?sslmode=require"
    assert split_password(url) == (f"postgresql://{user}@host:5432/db?sslmode=require", password)


@pytest.mark.parametrize(
    ("url", "public", "password"),
    [
        ("postgresql://me@host:5432/db", "postgresql://me@host:5432/db", None),
        ("postgresql://host:5432/db?user=me@corp", "postgresql://host:5432/db?user=me@corp", None),
        ("postgresql://host/db?password=a b&user=me", "postgresql://host/db?user=me", "a b"),
    ],
)
def test_other_forms_of_url(url, public, password):
    assert split_password(url) == (public, password)
