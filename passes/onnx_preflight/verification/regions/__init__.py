"""Runs that check a proof, on regions cut out of the models.

The passes and the proof share the analysis, and so could share a mistake. One that shows only past
a crop at 48,000 samples escapes the few runs that a whole model can afford. A region of a few
nodes is cheap at any size, so each is run on both sides of the constants that it holds.

1. Each node alone must give the shapes and the numbers that the analysis says.
2. It must refuse the sizes that the analysis says it refuses.
3. The nodes that an edit took out and those that it put in must give the same bits.

A region's inputs are shaped as the analysis says. That takes nothing on trust, since step 1 has
held those shapes against the kernels that make them.
"""

from onnx_preflight.verification.regions.checks import Contradiction, check_regions

__all__ = ["Contradiction", "check_regions"]
