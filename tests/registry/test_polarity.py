# ruff: noqa: RUF001
import pytest

from tpuexp.registry.features.polarity import positive_of

SAID = """POSITIVE/Negative pos/neg positivo/negativo positif/négatif pozytywny/negatywny P/N
положительный/отрицательный θετικό/αρνητικό 阳性/阴性 陽性/陰性 양성/음성 sim/não tak/nie 是/否
evet/hayır はい/いいえ +/- +/− +1/-1 1.0/-1.0 1/-1 ✓/✗ 👍/👎 >50K/<=50K HER2+/HER2- HER2+ve/HER2-ve
tested_positive/tested_negative __label__pos/__label__neg LABEL_1/LABEL_0 spam/not_spam
Fraud/NonFraud churn/no-churn Detected/NotDetected present/absent positive/other
suspicious/negative with_mask/without_mask recurrence-events/no-recurrence-events
has_fever/no_fever"""
UNSAID = "M/F NO/SE N/E cat/dog 1/2 good/bad type-a/type_b normal/abnormal post/comment -1/-2 e/p"


@pytest.mark.parametrize("pair", SAID.split())
def test_words_and_signs_say_which_class_is_positive(pair):
    positive, negative = pair.split("/")
    assert positive_of(positive, negative) == positive_of(negative, positive) == positive


@pytest.mark.parametrize("pair", UNSAID.split())
def test_other_names_say_nothing(pair):
    assert positive_of(*pair.split("/")) is None
