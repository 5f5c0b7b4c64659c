"""Seeded sampling of neighbours, negative edges and random walks; layer-wise inference."""

from khop.sampling.feature_cache import FeatureCache
from khop.sampling.layerwise import layerwise
from khop.sampling.loader import NeighborLoader
from khop.sampling.negatives import non_links
from khop.sampling.neighbor_sampler import SampledBatch
from khop.sampling.walks import Walker

__all__ = ["FeatureCache", "NeighborLoader", "SampledBatch", "Walker", "layerwise", "non_links"]
