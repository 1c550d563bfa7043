"""GLM-4.5 to 4.7: plain attention that rotates part of each head, and DeepSeek V3's mixture of experts."""

from typing import Any

from jaxserve.families import routed
from jaxserve.families.base import Family, Fields, read_dense


def _glm4_moe(config: Any) -> Fields:
    experts = routed.read_routed_experts(config, routed.read_sigmoid_routing(config))
    own = {"head_norms": config.use_qk_norm, "out_bias": False, "experts": experts}
    return read_dense(config, partial_rope=True) | own


FAMILIES = {"glm4_moe": Family(_glm4_moe, routed.NAMES, mtp=routed.MTP)}
