"""The upgrade of a model's state from formats 1 and 2 to format 3.

Format 2 only added keys to format 1, and the default of each reproduces format 1's predictions.
The keys that are read from `old` keep the spelling that those formats gave them.
"""

import json
import re

import torch

from khop.data.graph_data import GRAPH, NODE, SOURCE, TARGET
from khop.preprocessing.molecules import BOND_TYPES
from khop.utils.state import State

GRAPH_NETWORK_KEYS = {
    r"^body\.lead_in\.": "encoder.input_projection.",
    r"^body\.": "encoder.",
    r"^read\.": "readout.",
    r"^read_wide\.": "sparse_readout.",
    r"^answer\.": "output.",
    r"^centre$": "mean",
    r"^usual_size$": "mean_num_nodes",
}


def upgrade_model(old: State) -> State:
    task, schema = old["task"], old["schema"]
    model: State = {}
    if vocabulary := old.get("roster"):
        model["vocabulary"] = _upgrade_vocabulary(vocabulary, len(schema.get("sides", ())) == 2)
    if "heads" in old:
        pairs = zip(old["heads"], schema["labels"], strict=True)
        model["heads"] = [head | {"label": label} for head, label in pairs]
    if "parts" in old:
        # Masks over the vocabulary become sorted indices.
        indices = {key: value for key, value in old["parts"].items() if value is not None}
        indices |= {key: x.nonzero()[:, 0] for key, x in indices.items() if x.dtype == torch.bool}
        model["is_sampled"] = old["sampled"]
        model["training_mask"] = _rename(indices, carved="moved_to_validation", withheld="held_out")
    if prior := old.get("prior"):
        model["prior"] = _rename(prior, offsets="indptr", columns="indices", shares="values")
    if edges := old.get("training_edges"):
        model["training_edges"] = _rename(edges, ends="edge_index", times="time")
    if task == "embeddings":
        model["dim"] = old["dim"]
        model["network"] = {"config": old["recipe"], "weights": old["weights"]}
    return {
        **{key: old[key] for key in ("task", "options", "metrics")},
        "schema": upgrade_schema(task, schema),
        "model": model,
        "ensemble": [_upgrade_member(member, task) for member in old.get("members", [])],
    }


def _upgrade_vocabulary(old: State, is_bipartite: bool) -> State:
    ids, type_sizes = old["ids"], [old["num_nodes"]]
    if is_bipartite:  # Each id had the prefix 0 or 1 of its node type.
        names = json.loads(ids.numpy().tobytes())
        source_count = sum(name.startswith("0") for name in names)
        type_sizes = [source_count, len(names) - source_count]
        text = json.dumps([name[1:] for name in names])
        ids = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    edges = {"edge_filter": old["edges"], "num_edges": old["num_edges"]}
    return {"ids": ids, "type_sizes": type_sizes, **edges}


def _upgrade_member(old: State, task: str) -> State:
    model = _rename(old["model"], recipe="config", inner="inner_power", outer="endpoint_power")
    if task == "graphs" and "weights" in model:
        for pattern, replacement in GRAPH_NETWORK_KEYS.items():
            weights = model["weights"].items()
            model["weights"] = {re.sub(pattern, replacement, key): x for key, x in weights}
    return _rename(old, cold_weight="weight_without_labels") | {"model": model}


def _rename(state: State, **new_keys: str) -> State:
    return {new_keys.get(key, key): value for key, value in state.items()}


def upgrade_schema(task: str, old: State) -> State:
    """Convert the schema `old` of a `task` model to the input of `Schema.from_state`."""
    if task == "graphs":
        return _upgrade_collection_schema(old)
    if task != "links":
        return _upgrade_node_schema(old)
    schemas = list(map(_upgrade_node_schema, old["sides"]))  # One schema per node type.
    names = [NODE] if len(schemas) == 1 else [SOURCE, TARGET]
    node_types = dict(zip(names, (schema["node_types"][NODE] for schema in schemas), strict=True))
    edges = schemas[0]["edges"] | {
        "time": old["time"],
        "date_order": old["date_order"],
        "dislike_threshold": old.get("dislike_threshold"),
        "converts_time_zones": old.get("converts_zones", False),
    }
    return schemas[0] | {"level": "pair", "node_types": node_types, "edges": edges}


def _upgrade_node_schema(old: State) -> State:
    roles = old["roles"]
    nodes = {"encoder": old["node_encoder"], "roles": roles, "decimal_marks": old["decimals"]}
    return {
        "level": "node",
        "node_types": {NODE: nodes},
        "edges": _upgrade_edge_schema(old, roles, roles["source"], roles["target"]),
        "read_options": old["options"],
        "labels": old["labels"],
    }


def _upgrade_collection_schema(old: State) -> State:
    roles, version = old["roles"], old.get("molecule_version", 1)
    collection = {"roles": roles, "decimal_marks": old["decimals"], "molecule_version": version}
    nodes, edges = {}, {"relations": [*BOND_TYPES]}
    if contents := old["contents"]:  # It is None for molecules.
        nodes = {"encoder": contents["node_encoder"]}
        edges = _upgrade_edge_schema(contents, roles, *roles["ends"])
        collection |= {"code": contents["code"], "vocabulary": contents["vocabulary"]}
    return {
        "level": "graph",
        "node_types": {NODE: nodes, GRAPH: {"encoder": old["encoder"]}},
        "edges": edges,
        "read_options": old["options"],
        "labels": old["labels"],
        "collection": collection,
    }


def _upgrade_edge_schema(
    old: State, roles: State, source: str | None = None, target: str | None = None
) -> State:
    return {
        "source": source,
        "target": target,
        "weight": roles["weight"],
        "relation": roles["relation"],
        "encoder": old["edge_encoder"],
        "is_directed": old["directed"],
        "relations": old["relations"],
        "median_weight": old["usual_weight"],
        "max_count": old.get("max_count", 1),
    }
