"""Tables of the GPUs that RunPod and SageMaker offer, and looking up a GPU by its name."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from worker.errors import SettingsError, did_you_mean, excerpt

# Words for a card's form factor or edition, which a name may add without meaning another card.
_FORMS = set(
    "pcie sxm sxm4 sxm5 sxm6 ac nvl hbm3 blackwell server workstation max q edition".split()
)


@dataclass(frozen=True)
class Card:
    name: str
    memory: int  # In bytes, as CUDA reports it: NVML's total minus what the driver reserves.
    capability: float  # The CUDA compute capability, or 0 if it is not known.
    pool: str | None = None  # The RunPod GPU pool that has this card.
    gpu_ids: tuple[str, ...] = ()  # RunPod's ids for this card, which equal the driver's names.
    taken: int = 0  # The bytes of its memory that the models of EXTRA_MODELS use.

    @property
    def is_slice(self) -> bool:
        """Whether this is a MIG slice of a card. A worker cannot combine several of them."""
        return "MIG" in self.name


def _card(name: str, gib: float, capability: float, pool: str | None = None, *ids: str) -> Card:
    return Card(name, int(gib * 2**30), capability, pool, tuple(f"NVIDIA {one}" for one in ids))


_PRO_6000_SERVER = "RTX PRO 6000 Blackwell Server Edition"
# A card's memory varies a little with the driver and with ECC. docs/sizing.md says which of these
# sizes come from real logs.
CARDS = (
    _card("T4", 14.56, 7.5),
    _card("RTX 2000 Ada", 15.57, 8.9, "AMPERE_16", "RTX 2000 Ada Generation"),
    _card("RTX A4000", 15.60, 8.6, "AMPERE_16", "RTX A4000"),
    _card("RTX 4000 Ada", 19.55, 8.9, "AMPERE_16", "RTX 4000 Ada Generation"),
    _card("RTX A4500", 19.57, 8.6, "AMPERE_16", "RTX A4500"),
    _card("L4", 22.03, 8.9, "AMPERE_24", "L4"),
    _card("A10G", 22.06, 8.6),
    _card("RTX 4090", 23.52, 8.9, "ADA_24", "GeForce RTX 4090"),
    _card("RTX A5000", 23.55, 8.6, "AMPERE_24", "RTX A5000"),
    _card("RTX 3090", 23.56, 8.6, "AMPERE_24", "GeForce RTX 3090"),
    _card("RTX PRO 6000 MIG 24GB", 23.62, 12.0, "AMPERE_24", f"{_PRO_6000_SERVER} MIG 1g.24gb"),
    _card("RTX PRO 4500", 31.37, 12.0, "BLACKWELL_32", "RTX PRO 4500 Blackwell"),
    _card("RTX 5090", 31.36, 12.0, "ADA_32_PRO", "GeForce RTX 5090"),
    _card("A100 40GB", 39.49, 8.0),
    _card("L40", 44.39, 8.9, "ADA_48_PRO", "L40"),
    _card("L40S", 44.39, 8.9, "ADA_48_PRO", "L40S"),
    _card("A40", 44.42, 8.6, "AMPERE_48", "A40"),
    _card("RTX 6000 Ada", 47.37, 8.9, "ADA_48_PRO", "RTX 6000 Ada Generation"),
    _card("RTX PRO 6000 MIG 48GB", 47.38, 12.0, "ADA_48_PRO", f"{_PRO_6000_SERVER} MIG 2g.48gb"),
    _card("RTX A6000", 47.40, 8.6, "AMPERE_48", "RTX A6000"),
    _card("A100", 79.15, 8.0, "AMPERE_80", "A100 80GB PCIe", "A100-SXM4-80GB"),
    _card("H100", 79.19, 9.0, "ADA_80_PRO", "H100 80GB HBM3", "H100 PCIe"),
    _card("H100 NVL", 93.10, 9.0, "ADA_80_PRO", "H100 NVL"),
    _card(
        "RTX PRO 6000",
        94.97,
        12.0,
        "BLACKWELL_96",
        _PRO_6000_SERVER,
        "RTX PRO 6000 Blackwell Workstation Edition",
        "RTX PRO 6000 Blackwell Max-Q Workstation Edition",
    ),
    _card("H200", 139.80, 9.0, "HOPPER_141", "H200"),
    _card("B200", 178.35, 10.0, "BLACKWELL_180", "B200"),
    _card("B300", 267.68, 10.3, "BLACKWELL_288", "B300 SXM6 AC"),
)


class Instance(NamedTuple):
    """A SageMaker instance type."""

    card: Card
    gpus: int
    memory: int  # The host's RAM in bytes.
    disk: int


# The sizes of each instance family, written as `size:GPUs:GiB of RAM:GB of disk`. The size 2 stands
# for `2xlarge`, and an empty size for `xlarge`.
_FAMILIES = {
    ("g4dn", "T4"): ":1:16:125 2:1:32:225 4:1:64:225 8:1:128:900 16:1:256:900 12:4:192:900",
    ("g5", "A10G"): """:1:16:250 2:1:32:450 4:1:64:600 8:1:128:900 16:1:256:1900
        12:4:192:3800 24:4:384:3800 48:8:768:7600""",
    ("g6", "L4"): """:1:16:250 2:1:32:450 4:1:64:600 8:1:128:900 16:1:256:1880
        12:4:192:3760 24:4:384:3760 48:8:768:7520""",
    ("g6e", "L40S"): """:1:32:250 2:1:64:450 4:1:128:600 8:1:256:900 16:1:512:1900
        12:4:384:3800 24:4:768:3800 48:8:1536:7600""",
    ("g7", "RTX PRO 4500"): """2:1:32:440 4:1:64:875 8:1:128:930
        12:2:192:1900 24:4:384:3800 48:8:768:7600""",
    ("g7e", "RTX PRO 6000"): """2:1:64:1900 4:1:128:1900 8:1:256:1900
        12:2:512:3800 24:4:1024:7600 48:8:2048:15200""",
    ("p4d", "A100 40GB"): "24:8:1152:8000",
    ("p4de", "A100"): "24:8:1152:8000",
    ("p5", "H100"): "4:1:256:3800 48:8:2048:30400",
    ("p5e", "H200"): "48:8:2048:30400",
    ("p5en", "H200"): "48:8:2048:30400",
    ("p6-b200", "B200"): "48:8:2048:30400",
    ("p6-b300", "B300"): "48:8:4096:30400",
}
_BY_NAME = {card.name: card for card in CARDS}
# SageMaker's instance types by name. Within a family, the smaller sizes come first.
INSTANCES = {
    f"ml.{family}.{size}xlarge": Instance(
        _BY_NAME[card], int(gpus), int(memory) * 2**30, int(disk) * 10**9
    )
    for (family, card), sizes in _FAMILIES.items()
    for size, gpus, memory, disk in (one.split(":") for one in sizes.split())
}


def named(name: str) -> list[Card]:
    """Return the cards that `name` refers to: a card's name, its driver's name or a RunPod pool."""
    if pooled := [card for card in CARDS if card.pool == name.strip().upper()]:
        return pooled
    wanted = _words(name)
    if exact := [card for card in CARDS if wanted in map(_words, (card.name, *card.gpu_ids))]:
        return exact
    # A name may also give the memory or the form factor, as in `A100-SXM4-40GB` or `RTX 4090 24GB`.
    size = next((int(word[:-2]) for word in wanted if re.fullmatch(r"\d+gb", word)), None)
    found = [
        card
        for card in CARDS
        if _words(card.name) <= wanted <= _words(card.name) | _FORMS | {f"{size}gb"}
        and (size is None or 0.9 < card.memory / (size * 2**30) < 1.01)
    ]
    if not found:
        raise SettingsError(
            f"The GPU {excerpt(name)} is not known.{did_you_mean(name, [*_BY_NAME, *INSTANCES])}",
            f"Give a RunPod pool, a SageMaker instance type, or one of: {', '.join(_BY_NAME)}.",
        )
    return [max(found, key=lambda card: len(_words(card.name)))]


def _words(name: str) -> set[str]:
    """Split a GPU's name into lowercase words without brand names; `80 GiB` becomes `80gb`."""
    plain = re.sub(r"nvidia|geforce|tesla|rtx|generation", " ", name.lower())
    return set(re.findall(r"[a-z0-9]+", re.sub(r"\b(\d+)\s*gi?b?\b", r"\1gb", plain)))
