"""Stands in for the visualizers of Isaac Lab 3, from which its frames come."""

import dataclasses

from submodules import submodule


@dataclasses.dataclass
class KitVisualizerCfg:
    headless: bool = False
    visualizer_type = "kit"


@dataclasses.dataclass
class NewtonGLVisualizerCfg:
    headless: bool = False
    visualizer_type = "newton_gl"


submodule("isaaclab_visualizers.kit", KitVisualizerCfg=KitVisualizerCfg)
submodule("isaaclab_visualizers.newton", NewtonGLVisualizerCfg=NewtonGLVisualizerCfg)
