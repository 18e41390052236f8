"""A critic's warm-up: the policy holds still while the critic learns what it earns, and then starts slowly."""


def actor_share(steps_before: int, fragment: int, warm_up_steps: int) -> float:
    """The share of its learning rate that the policy has for a `fragment` of so many steps.

    After the warm-up it rises to 1 over as many steps again. Adam's first steps are its largest, and its least exact.
    """
    if not warm_up_steps:
        return 1
    if steps_before < warm_up_steps:
        return 0
    return min((steps_before + fragment - warm_up_steps) / warm_up_steps, 1)
