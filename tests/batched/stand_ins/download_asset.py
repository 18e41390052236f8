"""Stands in for the module in which ManiSkill asks before it downloads."""


def prompt_yes_no(message):
    print(message)
    return input("(y|n): ") == "y"
