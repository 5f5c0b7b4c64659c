"""Helpers that the layers' tests share."""

import torch
from torch.func import functional_call

from khop import Graph, nn
from tests.reference import assert_matches

NUM_RELATIONS = 3


def assert_layers_match(candidate, reference, convert_weights, *inputs):
    """Under the same weights, compare the values and the gradients of inputs and weights.

    `candidate` and `reference` are each a module and a function of (module, *inputs) that calls it.
    `convert_weights` maps the reference's weights to the candidate's. The reference is float64.
    """
    names, parameters = zip(*reference[0].named_parameters(), strict=True)

    def make_functional(module, call, convert):
        def function(*tensors):
            weights = convert(dict(zip(names, tensors, strict=False)))
            assert weights.keys() == dict(module.named_parameters()).keys()
            return call(
                lambda *args: functional_call(module, weights, args), *tensors[len(names) :]
            )

        return function

    # Initial biases are often 0 and norm scales 1, which would hide a wrongly mapped parameter.
    values = [torch.randn_like(parameter) / 2 for parameter in parameters]
    assert_matches(
        make_functional(*candidate, convert_weights),
        make_functional(*reference, dict),
        *values,
        *inputs,
    )


def create_gnn(layer_type, widths=(5, 8, 3), **options):
    return nn.GNN(layer_type, widths, **{"heads": 2, "relations": NUM_RELATIONS} | options)


def replace_graph_fields(graph, **changes):
    names = "source", "target", "weight", "num_nodes", "relation"
    return Graph(**{name: getattr(graph, name) for name in names} | changes)
