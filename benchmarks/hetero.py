"""Time a training step of typed layers against PyG's `to_hetero`: python -m benchmarks.hetero

Each configuration runs in a fresh process, and PyG gets huge pages and its fastest adjacency
format. `to_hetero` runs as in PyG's tutorial, with `trim_to_layer`'s trimming between layers. The
rewritten PyG model also has one root weight per node type, and computes only the rows that the next
layer reads. Its SAGE is the same function as khop's, which equal initial losses confirm. PyG's
attention is `GATConv`, a different model from `HeteroAttention`.
"""

import argparse
import itertools
import json
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch_geometric import nn as pyg

import khop
from benchmarks.measure import format_time, print_table, run_command

WIDTH, HEADS, DEPTH, NUM_BATCHES, FANOUT = 128, 4, 2, 8, 10
# The (child, parent) tables of a motor racing database: 9 node types and 26 edge types.
FOREIGN_KEYS = [
    ("races", "circuits"),
    *itertools.product(["results", "qualifying"], ["races", "drivers", "teams"]),
    *itertools.product(["standings"], ["races", "drivers"]),
    *itertools.product(["team_results", "team_standings"], ["races", "teams"]),
]
# A citation graph, in the proportions of a thirtieth of ogbn-mag.
NODE_COUNTS = {"paper": 24_000, "author": 38_000, "field": 2_000, "institution": 300}
EDGE_COUNTS = {
    ("paper", "paper"): 180_000,
    ("author", "paper"): 240_000,
    ("field", "paper"): 250_000,
    ("institution", "author"): 35_000,
}
SEEDS_PER_TYPE = {"sampled": 64, "small": 8}
CASES = (*SEEDS_PER_TYPE, "full")
Counts, EdgeType = dict[str, int], tuple[str, str, str]


@dataclass
class Batch:
    counts: list[Counts]
    """The number of rows of each type that enter each layer, and that leave the last one."""
    csr: dict[EdgeType, tuple[np.ndarray, np.ndarray]]

    def __post_init__(self) -> None:
        self.x = {name: torch.randn(count, WIDTH) for name, count in self.counts[0].items()}
        self.y = torch.randint(WIDTH, [sum(self.counts[-1].values())])
        self.edge_index = {}
        for key, (indptr, indices) in self.csr.items():
            target = np.arange(len(indptr) - 1).repeat(np.diff(indptr))
            self.edge_index[key] = torch.from_numpy(np.stack([indices, target]))


def generate_sampled_batch(seed_count: int, rng: np.random.Generator) -> Batch:
    """Return disjoint trees, as a temporal sampler does: one parent, or up to FANOUT children."""
    keys = [(child, "child", parent) for child, parent in FOREIGN_KEYS]
    keys += [(parent, "parent", child) for child, parent in FOREIGN_KEYS]
    counts = [{key[0]: seed_count for key in keys}]
    degrees, sources = {key: [] for key in keys}, {key: [] for key in keys}
    for hop in range(DEPTH):
        total = dict(counts[0])
        for key in keys:
            frontier = counts[0][key[2]] - (counts[1][key[2]] if hop else 0)
            bounds = (0, FANOUT + 1) if key[1] == "child" else (1, 2)
            degrees[key].append(degree := rng.integers(*bounds, frontier))
            sources[key].append(total[key[0]] + np.arange(degree.sum(), dtype=np.int32))
            total[key[0]] += int(degree.sum())
        counts.insert(0, total)
    indptrs = {key: np.concatenate([[0], *degrees[key]]).cumsum() for key in keys}
    return Batch(counts, {key: (indptrs[key], np.concatenate(sources[key])) for key in keys})


def generate_full_graph(rng: np.random.Generator) -> Batch:
    csr = {}
    for names, count in EDGE_COUNTS.items():
        endpoints = [(NODE_COUNTS[name] * rng.random(count) ** 2).astype(int) for name in names]
        for relation, step in ("to", 1), ("reverse", -1):
            (source, target), (source_type, target_type) = endpoints[::step], names[::step]
            indptr = np.append(0, np.bincount(target, minlength=NODE_COUNTS[target_type]).cumsum())
            csr[source_type, relation, target_type] = indptr, source[np.lexsort([source, target])]
    return Batch([*[NODE_COUNTS] * DEPTH, {"paper": NODE_COUNTS["paper"]}], csr)


class KhopLayer(nn.Module):
    def __init__(self, model: str, node_types: list[str], edge_types: list[EdgeType]) -> None:
        super().__init__()
        arguments = WIDTH, WIDTH, node_types, edge_types
        is_sage = model == "sage"
        self.conv = (
            khop.nn.HeteroSAGE(*arguments)
            if is_sage
            else khop.nn.HeteroAttention(*arguments, HEADS)
        )

    def build_graph(self, batch: Batch, depth: int) -> khop.HeteroGraph:
        return khop.HeteroGraph.from_csr(batch.counts[depth], batch.csr, batch.counts[depth + 1])

    def forward(self, graph: khop.HeteroGraph, h: dict, _: Counts) -> dict[str, Tensor]:
        return self.conv(graph, h)


class HomogeneousLayer(nn.Module):
    def __init__(self, conv: nn.Module) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.conv(x, edge_index)


def convert_to_hetero(model: str, metadata: tuple, has_root: bool) -> nn.Module:
    if model == "sage":
        conv = pyg.SAGEConv(WIDTH, WIDTH, root_weight=has_root, bias=has_root)
    else:
        conv = pyg.GATConv((WIDTH, WIDTH), WIDTH // HEADS, HEADS, add_self_loops=False, bias=False)
    return pyg.to_hetero(HomogeneousLayer(conv), metadata)


class PygLayer(nn.Module):
    """`to_hetero` on the nodes and edges that the later layers need. It outputs all those nodes."""

    def __init__(self, model: str, node_types: list[str], edge_types: list[EdgeType]) -> None:
        super().__init__()
        self.keys = {key: self.rename(key) for key in edge_types if key[2] in node_types}
        names = dict.fromkeys(name for key in self.keys.values() for name in key[::2])
        self.is_trimmed_to_targets, self.uses_csr = type(self) is not PygLayer, False
        metadata = [*names], [*self.keys.values()]
        self.conv = convert_to_hetero(model, metadata, has_root=not self.is_trimmed_to_targets)

    def rename(self, key: EdgeType) -> EdgeType:
        return key

    def build_graph(self, batch: Batch, depth: int) -> dict[EdgeType, Tensor]:
        graph, (inputs, outputs) = {}, batch.counts[depth : depth + 2]
        for key, renamed in self.keys.items():
            indptr, indices = batch.csr[key]
            count = indptr[outputs[key[2]]]
            graph[renamed] = batch.edge_index[key][:, :count]
            if self.uses_csr:
                size = (outputs if self.is_trimmed_to_targets else inputs)[key[2]], inputs[key[0]]
                padded = np.full(size[0] + 1, count, np.int32)
                padded[: outputs[key[2]]] = indptr[: outputs[key[2]]]
                tensors = map(torch.from_numpy, (padded, indices[:count].astype(np.int32)))
                graph[renamed] = torch.sparse_csr_tensor(*tensors, torch.ones(count), size)
        return graph

    def forward(self, graph: dict, h: dict, counts: Counts) -> dict[str, Tensor]:
        out = self.conv(h, graph)
        return {name: out[name][:count] for name, count in counts.items()}


class RewrittenPygLayer(PygLayer):
    """Each type's targets are a node type of their own, so that no other row is computed."""

    def __init__(self, model: str, node_types: list[str], edge_types: list[EdgeType]) -> None:
        super().__init__(model, node_types, edge_types)
        self.roots = nn.ModuleDict({name: nn.Linear(WIDTH, WIDTH) for name in node_types})

    def rename(self, key: EdgeType) -> EdgeType:
        return key[0], key[1], key[2] + "_out"

    def forward(self, graph: dict, h: dict, counts: Counts) -> dict[str, Tensor]:
        targets = {k + "_out": h[k] if len(h[k]) == n else h[k][:n] for k, n in counts.items()}
        out = self.conv(h | targets, graph)
        return {k: root(targets[k + "_out"]) + out[k + "_out"] for k, root in self.roots.items()}

    @torch.no_grad()
    def copy_weights(self, layer: khop.nn.HeteroSAGE) -> None:
        convs = dict(self.conv.named_modules())
        for (name, keys), linear in zip(layer.incoming.items(), layer.output.linears, strict=True):
            *weights, root_weight = linear.weight.split(WIDTH, 1)
            self.roots[name].load_state_dict({"weight": root_weight, "bias": linear.bias})
            for key, weight in zip(keys, weights, strict=True):
                convs["conv." + "__".join(self.keys[key])].lin_l.weight.copy_(weight)


def create_step(case: str, model: str, variant: str) -> Callable[[], float]:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    if case == "full":
        batches = [generate_full_graph(rng)]
    else:
        batches = [generate_sampled_batch(SEEDS_PER_TYPE[case], rng) for _ in range(NUM_BATCHES)]
    arguments = [(model, [*counts], [*batches[0].csr]) for counts in batches[0].counts[1:]]
    layers = khop_layers = [KhopLayer(*x) for x in arguments]
    if variant != "khop":
        is_rewritten, form = variant.startswith("rewritten"), variant.partition(":")[2]
        layers = [(RewrittenPygLayer if is_rewritten else PygLayer)(*x) for x in arguments]
        for layer, khop_layer in zip(layers, khop_layers, strict=True):
            layer.uses_csr = form == "csr"
            if is_rewritten and model == "sage":
                layer.copy_weights(khop_layer.conv)
            if form == "accelerated":
                layer.conv = khop.accelerate(layer.conv)
            elif form == "compiled":
                layer.compile(dynamic=case != "full")
    optimizer = torch.optim.Adam(nn.ModuleList(layers).parameters(), fused=True)
    indices = itertools.cycle(range(len(batches)))

    def build_graph(index: int, depth: int) -> object:
        return layers[depth].build_graph(batches[index], depth)

    get_graph = cache(build_graph) if case == "full" else build_graph

    def run_step() -> float:
        batch = batches[index := next(indices)]
        h = batch.x
        for depth, layer in enumerate(layers):
            h = {name: x.relu() for name, x in h.items()} if depth else h
            h = layer(get_graph(index, depth), h, batch.counts[depth + 1])
        logits = torch.cat([h[name] for name in batch.counts[-1]])
        optimizer.zero_grad()
        (loss := cross_entropy(logits, batch.y)).backward()
        optimizer.step()
        return loss.item()

    return run_step


def time_step(case: str, model: str, variant: str, budget_seconds: float) -> dict[str, float]:
    """Return the initial loss and the median time: CPU time on one thread, else elapsed time."""
    warnings.simplefilter("ignore")  # PyG warns about node types that are only sources.
    run_step, times = create_step(case, model, variant), []
    initial_loss = run_step()
    read_clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    while len(times) < 3 or sum(times[1:]) < budget_seconds:
        start = read_clock()
        run_step()
        times.append(read_clock() - start)
    return {"seconds": statistics.median(times), "initial_loss": initial_loss}


def run_worker(case: str, model: str, variant: str, seconds: float) -> dict[str, float]:
    command = "-m", "benchmarks.hetero", f"--seconds={seconds}", "--worker", case, model, variant
    variables = (
        {} if variant in ("khop", "to_hetero:accelerated") else {"THP_MEM_ALLOC_ENABLE": "1"}
    )
    return json.loads(run_command(sys.executable, *command, **variables).output.splitlines()[-1])


def compare_variants(cases: list[str], seconds: float, compiles: bool) -> Iterator[list[str]]:
    for case, model in itertools.product(cases, ["sage", "attention"]):
        run = partial(run_worker, case, model, seconds=seconds)
        own, accelerated = run("khop"), run("to_hetero:accelerated")
        row = [case, model, format_time(own["seconds"]), format_time(accelerated["seconds"])]
        forms = ["edge_index", *["csr"] * (model == "sage"), *["compiled"] * compiles]
        for name in "to_hetero", "rewritten":
            best = min((run(f"{name}:{form}") for form in forms), key=lambda x: x["seconds"])
            row.append(f"{format_time(best['seconds'])} ({best['seconds'] / own['seconds']:.1f}×)")
        if model == "sage":
            np.testing.assert_allclose(best["initial_loss"], own["initial_loss"], 1e-5)
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--seconds", type=float, default=2, help="time budget for repeating a step")
    parser.add_argument("--compile", action="store_true", help="also try PyG under torch.compile")
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        print(json.dumps(time_step(*options.worker, options.seconds)))
        return
    header = ["Graph", "Model", "khop", "Accelerated to_hetero", "to_hetero", "Rewritten PyG"]
    rows = compare_variants(options.case, options.seconds, options.compile)
    print_table("A typed training step (target: 2× to_hetero)", header, rows)


if __name__ == "__main__":
    main()
