"""What hardware costs by the hour, for when the platforms cannot be asked.

RunPod's prices are those of flex workers in its documentation. SageMaker's are on-demand prices in
us-east-1, from third parties' copies of AWS's price list. Hardware without a confirmed price is
left out.
"""

from collections.abc import Mapping

# US dollars an hour: for one GPU by RunPod's pool, and for a whole instance by SageMaker's type.
Prices = Mapping[str, float]

DATES = {"runpod": "2026-06", "sagemaker": "2026-08"}
_RUNPOD = {
    "AMPERE_16": 0.58,
    "AMPERE_24": 0.69,
    "ADA_24": 1.10,
    "AMPERE_48": 1.22,
    "ADA_48_PRO": 1.91,
    "AMPERE_80": 2.72,
    "BLACKWELL_96": 4.00,
    "ADA_80_PRO": 4.18,
    "HOPPER_141": 5.58,
    "BLACKWELL_180": 8.64,
}
# The sizes of each family as `size:dollars`, where 2 stands for `2xlarge` and nothing for `xlarge`.
_SAGEMAKER = {
    "g4dn": ":0.736 2:0.94 4:1.505 8:2.72 12:4.89 16:5.44",
    "g5": ":1.408 2:1.515 4:2.03 8:3.06 12:7.09 16:5.12 24:10.18 48:20.36",
    "g6": ":1.127 2:1.222 4:1.654 8:2.518 12:5.752 16:4.246 24:8.344 48:16.688",
    "g6e": ":2.6054 2:2.803 4:3.755 8:5.661 12:13.116 24:18.832 48:37.664",
    "g7e": "2:4.204 4:4.998 8:6.585 12:10.358 24:20.715 48:41.43",
    "p4d": "24:25.251",
    "p4de": "24:31.564",
    "p5": "48:63.296",
}
TABLE: Prices = _RUNPOD | {
    f"ml.{family}.{size}xlarge": float(dollars)
    for family, sizes in _SAGEMAKER.items()
    for size, dollars in (one.split(":") for one in sizes.split())
}
