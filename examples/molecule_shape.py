"""Predict the 3D conformer of a small molecule from its bonds, with Evoformer-style blocks.

`PairAttention` learns the distances between atoms from conformers that RDKit generates, for
molecules that come with RDKit. Coordinates are then fitted to the distances of held-out molecules.
"""

import argparse
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import torch
from rdkit import Chem, RDConfig, rdBase
from rdkit.Chem import rdDistGeom

import khop
from khop import nn, ops
from khop.tables.graphs import read_molecules
from khop.training import Objective, Trainer

MIN_ATOMS, MAX_ATOMS, MAX_PATH_LENGTH = 6, 20, 12
WIDTH, PAIR_WIDTH, DEPTH, BATCH_SIZE = 64, 32, 3, 16


def generate_conformers(num_molecules: int, seed: int) -> list[Chem.Mol]:
    """Return `num_molecules` distinct molecules, each with one conformer and no hydrogens."""
    lines = Path(RDConfig.RDDataDir, "NCI", "first_5K.smi").read_text().splitlines()
    by_smiles: dict[str, Chem.Mol] = {}
    with rdBase.BlockLogs():
        for line in np.random.default_rng(seed).permutation(lines):
            parsed = Chem.MolFromSmiles(smiles := line.split()[0])
            if parsed and "." not in smiles and MIN_ATOMS <= parsed.GetNumAtoms() <= MAX_ATOMS:
                molecule = Chem.AddHs(parsed)
                if rdDistGeom.EmbedMolecule(molecule, maxAttempts=5, randomSeed=seed + 1) == 0:
                    molecule.SetProp("_Name", smiles)
                    by_smiles[Chem.MolToSmiles(parsed)] = Chem.RemoveHs(molecule)
            if len(by_smiles) == num_molecules:
                break
    return list(by_smiles.values())


class SizeGroup:
    """Dense tensors for molecules with the same number of atoms.

    `atoms` has shape [molecules, atoms, features]. The others are [molecules, atoms, atoms, ...].
    """

    def __init__(self, molecules: list[Chem.Mol]) -> None:
        self.molecules, size = molecules, molecules[0].GetNumAtoms()
        featurized = read_molecules([molecule.GetProp("_Name") for molecule in molecules])
        self.atoms = torch.from_numpy(featurized.nodes).unflatten(0, (-1, size))
        paths = np.stack([Chem.GetDistanceMatrix(molecule) for molecule in molecules])
        self.paths = torch.from_numpy(paths).long().clamp(max=MAX_PATH_LENGTH)
        bonds = torch.zeros(len(molecules) * size, size, featurized.edges.shape[1])
        bonds[featurized.graph.target, featurized.graph.source % size] = torch.from_numpy(
            featurized.edges
        )
        one_hot_lengths = torch.eye(MAX_PATH_LENGTH + 1)[self.paths]
        self.pairs = torch.cat([one_hot_lengths, bonds.unflatten(0, (-1, size))], 3)
        distances = [Chem.Get3DDistanceMatrix(molecule) for molecule in molecules]
        self.distances = torch.from_numpy(np.stack(distances)).float()


def group_by_size(molecules: list[Chem.Mol]) -> list[SizeGroup]:
    by_size = defaultdict(list)
    for molecule in molecules:
        by_size[molecule.GetNumAtoms()].append(molecule)
    return list(map(SizeGroup, by_size.values()))


class DistanceNetwork(torch.nn.Module):
    """Predicts a correction to the median distance for each shortest-path length."""

    def __init__(
        self, example_group: SizeGroup, median_distances: torch.Tensor, update_pairs: bool
    ) -> None:
        super().__init__()
        self.median_distances = median_distances
        self.atom = nn.Linear(example_group.atoms.shape[-1], WIDTH)
        self.pair = nn.Linear(example_group.pairs.shape[-1], PAIR_WIDTH)
        self.blocks = torch.nn.ModuleList(
            nn.PairAttention(WIDTH, PAIR_WIDTH, heads=4, update_pairs=update_pairs)
            for _ in range(DEPTH)
        )
        self.endpoint, self.head = nn.Linear(WIDTH, PAIR_WIDTH), nn.MLP(PAIR_WIDTH, WIDTH, 1)

    def forward(self, group: SizeGroup, rows: torch.Tensor | slice = slice(None)) -> torch.Tensor:
        atoms, paths = group.atoms[rows], group.paths[rows]
        graph = khop.complete([atoms.shape[1]] * len(atoms))
        h, z = self.atom(atoms.flatten(0, 1)), self.pair(group.pairs[rows].flatten(0, 2))
        for block in self.blocks:
            h, z = block(graph, h, z)
        endpoints = self.endpoint(h)
        correction = self.head(ops.to_edges(graph, endpoints, endpoints, z)).view(paths.shape)
        return self.median_distances[paths] * (1 + (correction + correction.mT) / 20)


class DistanceObjective(Objective):
    """The L1 loss of the predicted distances, as an `Objective` for `Trainer`."""

    def __init__(
        self, train: list[SizeGroup], val: list[SizeGroup], *network_arguments: object
    ) -> None:
        self.train, self.val = train, val
        self.network = DistanceNetwork(train[0], *network_arguments)

    def losses(self):
        batches = [
            (group, rows)
            for group in self.train
            for rows in torch.randperm(len(group.atoms)).split(BATCH_SIZE)
        ]
        for group, rows in (batches[index] for index in torch.randperm(len(batches))):
            yield (self.network(group, rows) - group.distances[rows]).abs().mean()

    def validate(self) -> tuple[float]:
        return (-compute_mae(self.network, self.val),)


def compute_mae(predict, groups: list[SizeGroup]) -> float:
    """Return the mean absolute error of `predict` in ångströms, excluding the diagonal."""
    errors = [(predict(group) - group.distances)[group.paths > 0] for group in groups]
    return float(torch.cat(errors).abs().mean())


def fit_coordinates(distances: np.ndarray) -> np.ndarray:
    """Return 3D coordinates whose pairwise distances approximate `distances`.

    Classical MDS gives the initial coordinates, and stress majorisation refines them, with larger
    weights for short distances. The result may be the mirror image of the true conformer.
    """
    centring_matrix = np.eye(len(distances)) - 1 / len(distances)
    values, vectors = np.linalg.eigh(-centring_matrix @ distances**2 @ centring_matrix / 2)
    points = vectors[:, -3:] * np.sqrt(values[-3:].clip(1e-4))
    weights = (1 - np.eye(len(distances))) / distances.clip(0.5) ** 4
    laplacian_pinv = np.linalg.pinv(np.diag(weights.sum(1)) - weights)
    for _ in range(200):
        coefficients = (
            weights * distances / np.linalg.norm(points[:, None] - points, axis=2).clip(1e-9)
        )
        points = laplacian_pinv @ (np.diag(coefficients.sum(1)) - coefficients) @ points
    return points


def write_conformers(network: DistanceNetwork, groups: list[SizeGroup], output_path: Path) -> None:
    with Chem.SDWriter(str(output_path)) as writer:
        for group in groups:
            for molecule, distances in zip(group.molecules, network(group), strict=True):
                molecule.GetConformer().SetPositions(fit_coordinates(distances.double().numpy()))
                writer.write(molecule)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--molecules", type=int, default=1200)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("shapes.sdf"))
    arguments = parser.parse_args()

    molecules = generate_conformers(arguments.molecules, arguments.seed)
    held_out_count = len(molecules) // 10
    splits = (
        molecules[:held_out_count],
        molecules[held_out_count : 2 * held_out_count],
        molecules[2 * held_out_count :],
    )
    test, val, train = map(group_by_size, splits)
    paths = torch.cat([group.paths.flatten() for group in train])
    distances = torch.cat([group.distances.flatten() for group in train])
    median_distances = torch.stack(
        [distances[paths == n].nanmedian() for n in range(MAX_PATH_LENGTH + 1)]
    )
    # The training molecules may lack the longest paths.
    median_distances = median_distances.nan_to_num().cummax(0).values

    print(f"Mean error of distances in {held_out_count} held-out molecules, in ångströms")
    baseline_error = compute_mae(lambda group: median_distances[group.paths], test)
    print(f"  fit on path length    {baseline_error:.3f}")
    for name, update_pairs in ("without pair updates", False), ("PairAttention", True):
        objective = partial(DistanceObjective, train, val, median_distances, update_pairs)
        trainer = Trainer(
            objective, lr=3e-3, weight_decay=0, seed=arguments.seed, epochs=arguments.epochs
        )
        trainer.train(arguments.epochs)
        network = trainer.objective.network.requires_grad_(False)
        network.load_state_dict(trainer.best_weights())
        print(f"  {name:<22}{compute_mae(network, test):.3f}", flush=True)
    write_conformers(network, test, arguments.out)
    print(f"Wrote their predicted conformers to {arguments.out}")


if __name__ == "__main__":
    main()
