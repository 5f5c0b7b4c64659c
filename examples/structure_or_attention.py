"""Compare a GNN that uses the bonds of molecules with a Transformer that does not.

Both predict logP for RDKit's sample molecules, at several training set sizes. The atom features are
either the element alone, or also features that depend on the bonds, such as the hydrogen count.
"""

import argparse
from pathlib import Path

import numpy as np
import polars as pl
from rdkit import Chem, RDConfig, rdBase
from rdkit.Chem import Crippen

import khop

ATOM_FEATURES = {
    "element": Chem.Atom.GetSymbol,
    "degree": Chem.Atom.GetDegree,
    "hydrogens": Chem.Atom.GetTotalNumHs,
    "aromatic": Chem.Atom.GetIsAromatic,
    "charge": Chem.Atom.GetFormalCharge,
}
MAX_ATOMS = 25


def create_tables(num_molecules: int) -> list[pl.DataFrame]:
    """Return the tables of molecules, atoms and bonds."""
    lines = Path(RDConfig.RDDataDir, "NCI", "first_5K.smi").read_text().splitlines()
    molecules, atoms, bonds = [], [], []
    with rdBase.BlockLogs():
        for line in np.random.default_rng(0).permutation(lines):
            molecule, key = Chem.MolFromSmiles(line.split()[0]), {"molecule": len(molecules)}
            if not molecule or molecule.GetNumAtoms() > MAX_ATOMS:
                continue
            molecules.append(key | {"logp": Crippen.MolLogP(molecule)})
            for atom in molecule.GetAtoms():
                atoms.append(
                    key
                    | {"id": atom.GetIdx()}
                    | {feature: get_feature(atom) for feature, get_feature in ATOM_FEATURES.items()}
                )
            for bond in molecule.GetBonds():
                endpoints = {"source": bond.GetBeginAtomIdx(), "target": bond.GetEndAtomIdx()}
                bonds.append(key | endpoints | {"order": str(bond.GetBondType())})
            if len(molecules) == num_molecules:
                break
    return [pl.DataFrame(rows) for rows in (molecules, atoms, bonds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100, 500, 2500])
    parser.add_argument(
        "--held-out", type=int, default=500, help="size of each of the val and test splits"
    )
    parser.add_argument("--effort", default="quick")
    arguments = parser.parse_args()
    molecules, atoms, bonds = create_tables(2 * arguments.held_out + max(arguments.sizes))

    print("Test RMSE of logP")
    print(f"{'atoms':<10}{'training':>10}{'GIN':>10}{'Transformer':>14}")
    for name, features in ("element", ["element"]), ("all", list(ATOM_FEATURES)):
        for size in arguments.sizes:
            split = np.repeat(
                ["test", "val", "train"], [arguments.held_out, arguments.held_out, size]
            )
            graphs = molecules.head(len(split)).with_columns(split=split)
            options = {"features": features, "unknown_nodes": "drop", "effort": arguments.effort}
            gin = khop.GraphPredictor(model="gin", edge_features="order", **options)
            gin.fit(khop.read(graphs=graphs, nodes=atoms, edges=bonds))
            transformer = khop.GraphPredictor(model="transformer", **options)
            transformer.fit(khop.read(graphs=graphs, nodes=atoms))
            errors = [model.metrics_["test"]["rmse"] for model in (gin, transformer)]
            print(f"{name:<10}{size:>10}{errors[0]:>10.3f}{errors[1]:>14.3f}", flush=True)


if __name__ == "__main__":
    main()
