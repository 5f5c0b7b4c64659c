from random import Random

import pytest


@pytest.fixture
def rng(request):
    """Fixed seeds, since Hypothesis's derandomized ones change with the imported source code."""
    return Random(request.param)
