"""The bound on what open requests hold."""

from hypothesis import given
from hypothesis import strategies as st

from triton_vllm_protocol.budget import Budget

STEPS = st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 150)) | st.integers(0, 50))


def holds(claim):
    return claim.granted.done() and not claim.granted.cancelled()


@given(STEPS)
def test_it_is_never_exceeded_and_every_claim_gets_its_turn(steps):
    budget, claims = Budget(100), []
    for step in steps:
        if isinstance(step, tuple):
            claims.append(budget.claim(*step))
        elif claims:
            claims.pop(step % len(claims)).release()
        held = [claim for claim in claims if holds(claim)]
        assert sum(claim.amount for claim in held) <= 100
        assert all(sum(c.amount for c in held if c.caller == name) <= 75 for name in "abc")
    while claims:
        claims.remove(granted := next(filter(holds, claims)))
        granted.release()


def test_a_caller_passes_the_line_of_one_who_holds_more():
    budget = Budget(100)
    first, second, third = (budget.claim("flood", 35) for _ in range(3))
    small, large = budget.claim("other", 20), budget.claim("last", 30)
    assert list(map(holds, (first, second, third, small, large))) == [
        True,
        True,
        False,
        True,
        False,
    ]
    first.shrink(10)
    assert (holds(large), holds(third)) == (True, False)
