"""Finding nodes, graphs, molecules and records that are duplicates of one example."""

import numpy as np
from scipy.sparse import csr_array

from khop.data.dataset import Dataset, Examples
from khop.data.graph_data import GRAPH, GraphData
from khop.preprocessing.features import Features, TableEncoder
from khop.preprocessing.labels import Target
from khop.tables.ids import NodeIds
from khop.utils.hashing import hash_int64

HASH_CHUNK_SIZE = 1 << 22  # The number of feature values per chunk.
MAX_SAMPLE_ROWS = 1000
MAX_CHANCE_MATCHES = 0.2  # The expected number of equal rows, if columns are independent.
STRICT_CHANCE_MATCHES = 0.001  # The limit in a table where chance matches are common.
MIN_DISTINCT_ROWS = 10
MIN_DUPLICATE_FRACTION = 0.25  # With one feature column, fewer matches may be coincidences.
MIN_CONTINUOUS_VALUES = 100  # A column with fewer may be a coarse scale, such as age in years.
MAX_SMALL_GROUP = 10
MIN_DISTINCT_ROWS_FOR_LARGE_GROUPS = 50
WEISFEILER_LEHMAN_ROUNDS = 4


def group_duplicate_nodes(dataset: Dataset) -> np.ndarray:
    """Return a group key for each node: its id hash, shared among duplicate labelled nodes."""
    nodes, encoder = dataset.graph.nodes, dataset.schema.node_encoder
    return group_duplicate_rows(nodes.ids.hashes, nodes.features, encoder, dataset.examples)


def group_duplicate_rows(
    keys: np.ndarray, features: Features, encoder: TableEncoder, examples: Examples
) -> np.ndarray:
    """Return `keys`, with one key shared among each group of duplicate labelled `examples`.

    Duplicates are equal in every feature, with values so rare that a chance match is unlikely.
    """
    is_labelled, split = examples.is_labelled, examples.split
    if split is not None:  # Training rows are split again only if there are no validation rows.
        is_labelled = is_labelled & split.train & ~(split.val & is_labelled).any()
    rows = np.flatnonzero(is_labelled)
    width = len(features.dense_columns) + bool(features.sparse_columns) * 256
    if not (width and len(rows)):
        return keys
    chunks = np.array_split(rows, 1 + len(rows) * width // HASH_CHUNK_SIZE)
    hashes = np.concatenate([_hash_rows(features.dense[c], features.sparse[c]) for c in chunks])
    if (np.diff(np.sort(hashes)) > 0).all():
        return keys
    _, first, group, sizes = np.unique(hashes, True, True, True)
    stypes = {item.column: item.name for item in encoder.encoders}
    may_be_chance = len(stypes) == 1 and (sizes[group] > 1).mean() < MIN_DUPLICATE_FRACTION
    if len(first) < MIN_DISTINCT_ROWS or may_be_chance:
        return keys
    sample = keys[rows].argsort()[:MAX_SAMPLE_ROWS]  # Random, since keys are hashes.
    sample_sizes = np.bincount(group[sample], minlength=len(first))
    frequencies = _ValueFrequencies(features, stypes, rows[sample], sample_sizes)
    mean_matches = len(first) * frequencies.estimate(rows[sample], group[sample]).mean(0).prod()
    limit = MAX_CHANCE_MATCHES if mean_matches <= MAX_CHANCE_MATCHES else STRICT_CHANCE_MATCHES
    repeated, is_common = np.flatnonzero(sizes > 1), np.zeros(len(first), bool)
    for chunk in np.array_split(repeated, 1 + len(repeated) * width // HASH_CHUNK_SIZE):
        matches = len(first) * frequencies.estimate(rows[first[chunk]], chunk).prod(1)
        is_common[chunk] = matches > limit
    is_rare = ~is_common[group]
    return _merge_keys(keys, rows[is_rare], hashes[is_rare], examples.targets)


def group_duplicate_graphs(graph: GraphData, examples: Examples) -> tuple[np.ndarray, np.ndarray]:
    """Return a group key and a content hash for each graph. Duplicates share both.

    New rows in the table do not change the keys.
    """
    graphs = graph.node_types[GRAPH]
    if "canonical_smiles" in graphs.attributes:
        hashes = NodeIds(graphs.attributes["canonical_smiles"]).hashes
        return hashes, hashes
    hashes = hash_int64(_hash_structures(graph))
    hashes = hashes + _hash_rows(graphs.features.dense, graphs.features.sparse)
    # Encoded features depend on the other rows, so the keys come from the ids.
    rows = np.flatnonzero(examples.is_labelled & (examples.split.train if examples.split else True))
    return _merge_keys(graphs.ids.hashes, rows, hashes[rows], examples.targets), hashes


def _merge_keys(
    keys: np.ndarray, rows: np.ndarray, hashes: np.ndarray, targets: list[Target]
) -> np.ndarray:
    """Return `keys` with each group of `rows` with equal `hashes` set to its smallest key.

    A large group may merely share a category, so its labels must be equal too.
    """
    _, first, group, sizes = np.unique(hashes, True, True, True)
    if len(first) < MIN_DISTINCT_ROWS:
        return keys
    is_duplicate = sizes <= MAX_SMALL_GROUP
    if len(first) >= MIN_DISTINCT_ROWS_FOR_LARGE_GROUPS:
        differs = _compare_labels(targets, rows, rows[first[group]])
        is_duplicate |= np.bincount(group, differs) == 0
    keys, smallest = np.array(keys), np.full(len(first), np.iinfo(np.int64).max)
    np.minimum.at(smallest, group, keys[rows])
    keys[rows] = np.where(is_duplicate[group], smallest[group], keys[rows])
    return keys


def _compare_labels(targets: list[Target], rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return whether each of `rows` differs in any label from the matching row of `others`."""
    differs = np.zeros(len(rows), bool)
    for target in targets:
        unequal = (target.values[rows] != target.values[others]).reshape(len(rows), -1).any(1)
        differs |= unequal & (target.is_labelled[rows] | target.is_labelled[others])
    return differs


def _hash_rows(
    dense: np.ndarray, sparse: csr_array, columns: csr_array | None = None
) -> np.ndarray:
    """Hash each row, or each cell if `columns` maps encoded features to table columns."""
    width = dense.shape[1]
    factors = hash_int64(np.arange(1, width + sparse.shape[1] + 1)) | np.uint64(1)
    dense_bits = (dense + np.float32(0)).view(np.uint32)  # Adding 0 turns -0.0 into 0.0.
    bits = sparse.data.view(np.uint32).astype(np.uint64)
    sparse_bits = csr_array((bits, sparse.indices, sparse.indptr), sparse.shape)
    if columns is None:
        return dense_bits @ factors[:width] + sparse_bits @ factors[width:]
    weights = csr_array((factors, columns.indices, columns.indptr), columns.shape)
    return dense_bits @ weights[:width] + (sparse_bits @ weights[width:]).toarray()


def _hash_structures(data: GraphData) -> np.ndarray:
    """Return each graph's Weisfeiler-Lehman hash, which ignores ids and node and edge order."""
    graph, features, one = data.edges.graph, data.nodes.features, np.uint64(1)
    # Adding 1 gives a row of zeros a non-zero hash, so that such rows are counted.
    node_hashes = hash_int64(_hash_rows(features.dense, features.sparse) + one)
    if (codes := data.nodes.attributes.get("code")) is not None:  # Rare codes share one feature.
        node_hashes = hash_int64(node_hashes + hash_int64(codes.astype(np.int64) + 2))
    if not graph.is_complete:
        source, target = graph.source.numpy(), graph.target.numpy()
        # The features include the relation.
        columns = [values for values in (data.edges.features, graph.weight) if values is not None]
        dense = np.column_stack([np.zeros(len(source), np.float32), *columns])
        edge_hashes = hash_int64(_hash_rows(dense, csr_array(dense[:, :0])) + one)
        for _ in range(WEISFEILER_LEHMAN_ROUNDS):
            messages = hash_int64(node_hashes[source] + edge_hashes)
            node_hashes = hash_int64(node_hashes + _scatter_add(messages, target, graph.num_nodes))
    graph_index = np.arange(graph.num_graphs).repeat(graph.sizes.numpy())
    return _scatter_add(node_hashes, graph_index, graph.num_graphs)


def _scatter_add(values: np.ndarray, index: np.ndarray, size: int) -> np.ndarray:
    totals = np.zeros(size, np.uint64)
    np.add.at(totals, index, values)
    return totals


class _ValueFrequencies:
    """How often each feature column's values occur in a sample of rows."""

    def __init__(
        self, features: Features, stypes: dict[str, str], rows: np.ndarray, group_sizes: np.ndarray
    ) -> None:
        all_names = features.dense_columns + features.sparse_columns
        names, index = np.unique(all_names, return_inverse=True)
        self._features, self._group_sizes = features, group_sizes  # Counted within `rows`.
        self._columns = csr_array((np.ones(len(index)), index, np.arange(len(index) + 1)))
        self._sorted_values = np.sort(self._hash_values(rows), axis=1)
        column_stypes = np.array([stypes[name] for name in names])
        value_counts = 1 + np.count_nonzero(np.diff(self._sorted_values), axis=1)
        is_continuous = np.isin(column_stypes, ["text", "vector"])
        is_continuous |= (column_stypes != "category") & (value_counts >= MIN_CONTINUOUS_VALUES)
        # A discrete value can recur by chance even if no other sampled row has it.
        self._minimum = np.where(is_continuous, 0, 1 / len(group_sizes))

    def estimate(self, rows: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Return each value's frequency in the sample outside `groups`, as [rows, columns]."""
        pairs = zip(self._sorted_values, self._hash_values(rows), strict=True)
        counts = [sample.searchsorted(x, "right") - sample.searchsorted(x) for sample, x in pairs]
        excluded = self._group_sizes[groups, None]
        others = (self._sorted_values.shape[1] - excluded).clip(1)
        return np.maximum((np.column_stack(counts) - excluded) / others, self._minimum)

    def _hash_values(self, rows: np.ndarray) -> np.ndarray:
        return _hash_rows(self._features.dense[rows], self._features.sparse[rows], self._columns).T
