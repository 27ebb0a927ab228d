"""A request is honoured or refused."""

import pytest

from dask_agent import requires
from madeup import card, make_host, plan

MIB = 1 << 20
CARDS = {
    "T4": ("Tesla T4", 15360),
    "A100-40": ("NVIDIA A100-SXM4-40GB", 40960),
    "A100-80": ("NVIDIA A100 80GB PCIe", 81920),
    "H100": ("NVIDIA H100 80GB HBM3", 81559),
    "NVL": ("NVIDIA H100 NVL", 95830),
    "GH200": ("NVIDIA GH200 480GB", 97871),
    "virtual": ("NVIDIA A10-24Q", 24512),
    "board": ("NVIDIA PG506-232", 81920),
}


def offers(key, count):
    name, memory = CARDS[key]
    machine = [card(index, name=name, memory=memory * MIB) for index in range(count)]
    return plan(make_host(), machine, gpus_per_worker=str(count)).workers[0].resources


OFFERS = {f"{count}x{key}": offers(key, count) for key in CARDS for count in (1, 2)}


@pytest.mark.parametrize(
    ("asked", "runs_on"),
    [
        ({"gpu": 4}, ""),
        ({"gpu": 2, "gpu_memory": "90GB"}, "2xNVL 2xGH200"),
        ({"gpu": "t4-16gb"}, "1xT4 2xT4"),
        ({"gpu": "A100:2"}, "2xA100-40 2xA100-80"),
        ({"gpu": "A100-80GB"}, "1xA100-80 2xA100-80"),
        ({"gpu": "A100 80 GB", "gpu_memory": "1GB"}, "1xA100-80 2xA100-80"),
        ({"gpu": "a100-80g:2"}, "2xA100-80"),
        ({"gpu": "NVIDIA A100 80GB PCIe"}, "1xA100-80 2xA100-80"),
        ({"gpu": "A100-SXM"}, "1xA100-40 2xA100-40"),
        ({"gpu": "H100 NVL"}, "1xNVL 2xNVL"),
        ({"gpu": "GH200 480GB"}, "1xGH200 2xGH200"),
    ],
)
def test_where_a_request_runs(asked, runs_on):
    needs = requires(**asked).items()
    able = [key for key, has in OFFERS.items() if all(has.get(n, 0) >= need for n, need in needs)]
    assert able == runs_on.split()


@pytest.mark.parametrize("key", CARDS)
def test_a_card_meets_a_request_for_its_own_name(key):
    assert all(OFFERS[f"1x{key}"][n] >= need for n, need in requires(gpu=CARDS[key][0]).items())


@pytest.mark.parametrize(
    "asked",
    [
        *({"gpu": gpu} for gpu in (["A100", "H100"], "A100|H100", "A100 or H100", "A100 H100")),
        *({"gpu": gpu} for gpu in ("", "2", "80GB", ">=A100", "A100:0", "A100 1g.5gb", -1)),
        {"gpu_memory": ">20GB"},
        {"memory": "4GB-8GB"},
        {"compute_capability": (8.0, 9.0)},
        {"cores": float("nan")},
        {"site": ["a", "b"]},
    ],
    ids=str,
)
def test_what_cannot_be_expressed_is_refused(asked):
    with pytest.raises(ValueError, match=f"^{next(iter(asked))}=.*write"):
        requires(**asked)
