from tpuexp.testing import check_contract


def test_the_entries_keep_the_contract():
    check_contract("experiment=winds")
