"""Which chains the fast path takes, and the few numbers that it makes of one."""

import math

from logitsieve.backends.gpu.kernels.layout import FastPathChain
from logitsieve.stages.op import Op, Rule

_EDITS = {Rule.REPETITION, Rule.FREQUENCY, Rule.PRESENCE, Rule.BIAS}
_COLDEST, _HOTTEST = 1e-6, 1e6
_MOST_COOLING = 2
"""A typical set can lie far under the top, and more would take its weights out of float32."""


def fast_path_chain(ops: list[Op]) -> FastPathChain:
    """Top-k and min-p each keep a prefix whatever came before, so only top-p's position matters."""
    chain, temperature = FastPathChain(applies=True, keeps_all=True), 1.0
    for index, op in enumerate(ops):
        if op.rule == Rule.TEMPERATURE:
            temperature *= op.a
            if not _COLDEST < temperature < _HOTTEST:
                return FastPathChain()
        elif op.rule in _EDITS and chain.keeps_all:
            chain = chain._replace(edits=index + 1)
        elif (cut := _with_cut(chain, op, temperature)) is not None:
            chain = cut._replace(keeps_all=False)
        else:
            return FastPathChain()
    if chain.typical and 1 / temperature > _MOST_COOLING * chain.p_scale:
        return FastPathChain()
    return chain._replace(scale=1 / temperature)


def _with_cut(chain: FastPathChain, op: Op, temperature: float) -> FastPathChain | None:
    has_mass = chain.p < 1
    if op.min_keep > 1 or chain.typical:
        return None
    if op.rule == Rule.MIN_P:
        return chain._replace(reach=min(chain.reach, -math.log(op.a) * temperature))
    if op.rule == Rule.TOP_K and op.k == 1 and not op.keep_ties:
        return FastPathChain(applies=True, edits=chain.edits, k=1)
    if op.rule == Rule.TOP_K and not chain.k:
        k = min(op.k, 2**24)
        return chain._replace(k=k, k_keeps_ties=op.keep_ties, k_is_first=not has_mass)
    is_typical = op.rule == Rule.TYPICAL and chain.keeps_all and not op.k and op.a < 1
    if (op.rule == Rule.TOP_P and not has_mass) or is_typical:
        return chain._replace(
            p=op.a,
            p_keeps_ties=op.keep_ties,
            strict=op.strict,
            typical=is_typical,
            p_scale=1 / temperature,
            p_reach=chain.reach,
            weighs_all=chain.keeps_all,
        )
    return None
