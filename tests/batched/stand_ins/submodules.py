"""Lets a stand-in of one file have the submodules of the package that it imitates."""

import sys
import types


def submodule(name, **members):
    parent, _, own = name.rpartition(".")
    sys.modules[name] = types.ModuleType(name)
    vars(sys.modules[name]).update(members)
    setattr(sys.modules[parent], own, sys.modules[name])
    return sys.modules[name]
