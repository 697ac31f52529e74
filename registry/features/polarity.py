"""Tells from the names of two classes which is the positive one."""

# ruff: noqa: RUF001 - the words are in many alphabets

import re
import unicodedata


def _folded(text: str) -> str:
    """Drop case and accents, and give every dash and minus sign one spelling."""
    letters = unicodedata.normalize("NFKD", text.casefold())
    unmarked = "".join(c for c in letters if not unicodedata.category(c).startswith("M"))
    return re.sub("[\u2010-\u2015\u2212]", "-", unmarked)


def _words(text: str) -> tuple[str, ...]:
    return tuple(_folded(text).split())


# A word that starts like this says which class it is, whatever the other is called.
_POSITIVE_STEMS = _words(
    "positiv positif positief pozitiv pozitif pozytyw положител позитив θετικ 阳性 陽性 正面 "
    "积极 ポジティブ 양성 긍정 إيجابي חיובי सकारात्मक"
)
_NEGATIVE_STEMS = _words(
    "negativ negatif negatief negatyw отрицател негатив αρνητικ 阴性 陰性 负面 負面 消极 "
    "ネガティブ 음성 부정 سلبي שלילי नकारात्मक"
)
# These count only against each other, since F may be female and NO may be Norway.
_YES = _words(
    "pos p true t yes y on present with has ja j wahr oui o vrai si s sim v verdadero verdadeiro "
    "vero tak ano igen evet kyllä ya да так ναι 是 有 真 正 はい あり 예 네 نعم כן हाँ "
    "1 + > ≥ plus ✓ ✔ ✅ 👍"
)
_NO = _words(
    "neg n false f no off absent without nein falsch non faux não falso nee nej nei nie ne nem "
    "hayır hayir ei tidak нет ні όχι 否 无 無 假 负 負 いいえ なし 아니오 아니요 لا לא नहीं "
    "0 - < ≤ minus ✗ ✘ ❌ 👎"
)
_NEGATIONS = _words(
    "not no non without nicht kein keine ohne pas sans sin sem não niet geen nie не без 非 不 无 無"
)


def positive_of(first: str, second: str) -> str | None:
    """Return the one that its words or signs make the positive class, if they say."""
    for one, other in ((first, second), (second, first)):
        if _is_negation(other, of=one):
            return one
    ours, theirs = _tokens(first), _tokens(second)
    own_tokens = ours - theirs, theirs - ours  # as in tested_positive, HER2+ or LABEL_1
    signs = [_sign_by_stems(tokens) for tokens in own_tokens]
    if signs[0] == signs[1]:
        signs = [_sign_by_words(tokens) for tokens in own_tokens]
        if signs[0] * signs[1] >= 0:
            return None
    return first if signs[0] > signs[1] else second


def _is_negation(name: str, *, of: str) -> bool:
    """Whether it is the other name after a word such as "not", or after a minus sign."""
    negated, plain = (re.sub(r"[\W_]+", "", _folded(text)) for text in (name, of))
    if plain and _folded(name).removeprefix("-") == _folded(of).removeprefix("+"):
        return _folded(name).startswith("-")
    return len(plain) > 1 and any(negated == word + plain for word in _NEGATIONS)


def _tokens(name: str) -> set[str]:
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name)
    whole_numbers = re.sub(r"(?<=\d)[.,]0$", "", _folded(spaced))
    return set(re.findall(r"[^\W\d_]+|\d+|[^\w\s]", whole_numbers))


def _sign_by_stems(tokens: set[str]) -> int:
    is_positive = any(token.startswith(_POSITIVE_STEMS) for token in tokens)
    return is_positive - any(token.startswith(_NEGATIVE_STEMS) for token in tokens)


def _sign_by_words(tokens: set[str]) -> int:
    return (not tokens.isdisjoint(_YES)) - (not tokens.isdisjoint(_NO))
