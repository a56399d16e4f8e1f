"""The constants of stochastic rounding, which both back ends must share."""

import torch

#: Odd multipliers below 2³¹ that spread position, layer and element over 32 bits, then mix them.
POSITION_FACTOR = 0x3C6EF35F
LAYER_FACTOR = 0x2545F491
FIRST_MIX, SECOND_MIX = 0x7FEB352D, 0x68E31DA5
#: Per dtype: the bits of its fraction, and its smallest step that is a normal float32.
SPACING = {torch.bfloat16: (7, 2.0**-126), torch.float16: (10, 2.0**-24)}
