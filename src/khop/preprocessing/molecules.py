"""Conversion of SMILES to atom and bond features, descriptors and fingerprints, using RDKit.

The features do not depend on how a SMILES is written. A saved model relies on their order, and
records the `version` that it was trained on. Version 1 keeps atom maps and lacks the CIP labels r
and s. This is the only module that uses RDKit's private API: `_Calc*Contribs` and `_CIPCode`.
"""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import polars as pl
from scipy import sparse

from khop.errors import KhopError
from khop.graph import Graph
from khop.io.limits import MAX_SMILES_LENGTH
from khop.io.table import Table, normalize_name
from khop.io.text import to_text

FEATURE_VERSION = 2
ATOM_MAP = re.compile(r":\d+\]")
SAMPLE_ROWS = 50

_stereo_lock = threading.RLock()
ELEMENTS = (6, 7, 8, 9, 15, 16, 17, 35, 53, 5, 14, 1)
BOND_TYPES = {"single": 1, "double": 2, "triple": 3, "aromatic": 12}  # RDKit's enum values.
HYBRIDIZATIONS = (2, 3, 4)  # RDKit's enum values for sp, sp2 and sp3.
RING_SIZES = (3, 4, 5, 6, 7)
MORGAN_BITS, MACCS_BITS = 2048, 167
MAX_DRAWN_ATOMS = 200
MAX_CIP_ITERATIONS = 1_250_000
CHUNK_SIZE = 2000  # Bounds the memory of RDKit's objects, which are far larger than the features.
DESCRIPTORS = (
    *("CalcCrippenDescriptors", "CalcTPSA", "CalcLabuteASA", "CalcExactMolWt", "CalcNumHBD"),
    *("CalcNumHBA", "CalcNumAromaticRings", "CalcNumAmideBonds", "CalcFractionCSP3"),
    *("CalcHallKierAlpha", "CalcKappa1", "CalcChi1v"),
    *("MQNs_", "SlogP_VSA_", "SMR_VSA_", "PEOE_VSA_"),
)


@contextmanager
def configure_rdkit() -> Iterator[None]:
    """Temporarily silence RDKit's log and enable its legacy stereo perception."""
    try:
        from rdkit import Chem, rdBase
    except ImportError:
        cause = "Reading SMILES needs RDKit, which is the extra khop[chem]."
        raise KhopError(f"{cause} Run: pip install rdkit") from None

    with _stereo_lock, rdBase.BlockLogs():
        if not (was_legacy := Chem.GetUseLegacyStereoPerception()):
            Chem.SetUseLegacyStereoPerception(True)  # RDKit has only this process-wide switch.
        try:
            yield
        finally:
            if not was_legacy:
                Chem.SetUseLegacyStereoPerception(False)


def parse_smiles(text: str | None, version: int = FEATURE_VERSION) -> Any:
    """Return the molecule for `text`, or an error message. Call it within `configure_rdkit`."""
    from rdkit import Chem

    if not text:
        return "the cell is empty"
    if len(text) > MAX_SMILES_LENGTH:
        return f"it has {len(text):,} characters, and the limit is {MAX_SMILES_LENGTH:,}"
    if not (text.isascii() and text.isprintable()):  # RDKit would silently truncate it.
        return "it contains a non-ASCII or control character"
    if version > 1:  # Before parsing, because map numbers take part in stereo perception.
        text = ATOM_MAP.sub("]", text)
    parameters = Chem.SmilesParserParams()
    parameters.parseName = False  # Otherwise `CC O` would be parsed as ethane.
    if (molecule := Chem.MolFromSmiles(text, parameters)) is not None:
        return molecule
    parameters.sanitize = parameters.removeHs = False
    if (molecule := Chem.MolFromSmiles(text, parameters)) is None:
        return "it is not valid SMILES"
    problems = [problem.Message() for problem in Chem.DetectChemistryProblems(molecule)]
    return " ".join(problems[0].split()) if problems else "it fails RDKit's sanitization"


def find_smiles_columns(table: Table) -> list[str]:
    """Return the column named `smiles`, or else the columns that hold mostly valid SMILES.

    Among several, those with `smiles` in their name are preferred.
    """
    if name := table.find_column("smiles"):
        return [name]
    names = []
    for values in table.frame.gather_every(1 + table.frame.height // SAMPLE_ROWS):
        if values.dtype.is_numeric() or values.dtype.is_nested():
            continue
        text = to_text(values).drop_nulls()
        # One letter, such as N for no, is a valid SMILES too.
        if not text.str.contains(r"^[BCNOPSFIbcnops*\[]\S").any():
            continue
        with configure_rdkit():
            valid_count = sum(not isinstance(parse_smiles(value), str) for value in text)
        if valid_count >= 0.6 * len(text):
            names.append(values.name)
    return [name for name in names if "smiles" in normalize_name(name)] or names


@dataclass(frozen=True, kw_only=True)
class Molecules:
    """A batch of molecules. An invalid one has no atoms, and a message in `errors`."""

    graph: Graph
    nodes: np.ndarray  # Atom features.
    edges: np.ndarray  # Bond features, for both directions of each bond.
    descriptors: np.ndarray
    fingerprints: sparse.csr_array
    errors: pl.Series
    smiles: pl.Series
    canonical_smiles: pl.Series
    scaffolds: pl.Series | None


def read_molecules(
    smiles: Sequence[str | None], scaffolds: bool = False, version: int = FEATURE_VERSION
) -> Molecules:
    starts = range(0, max(len(smiles), 1), CHUNK_SIZE)
    with configure_rdkit():
        chunks = [_read_chunk(smiles[i : i + CHUNK_SIZE], scaffolds, version) for i in starts]
    errors, canonical, scaffold_smiles, counts, *arrays = zip(*chunks, strict=True)
    sizes, bond_counts, pairs, types, atoms, bonds, descriptors = map(np.concatenate, arrays)
    pairs += (sizes.cumsum() - sizes).repeat(bond_counts)[:, None]
    return Molecules(
        graph=Graph(pairs.ravel(), pairs[:, ::-1].ravel(), relation=types.repeat(2), sizes=sizes),
        nodes=atoms,
        edges=bonds.repeat(2, 0),
        descriptors=descriptors,
        fingerprints=counts[0] if len(counts) == 1 else sparse.vstack(counts, format="csr"),
        errors=pl.Series("problem", [*chain(*errors)], pl.String),
        smiles=pl.Series(smiles, dtype=pl.String),
        canonical_smiles=pl.Series([*chain(*canonical)], dtype=pl.String),
        scaffolds=pl.Series("scaffold", chain(*scaffold_smiles), pl.String) if scaffolds else None,
    )


def get_atom_names(smiles: str, version: int) -> list[str]:
    """Return names such as C1 and O2: each atom's element and position in `smiles`."""
    with configure_rdkit():
        atoms = parse_smiles(smiles, version).GetAtoms()
    return [f"{atom.GetSymbol()}{atom.GetIdx() + 1}" for atom in atoms]


def draw_molecule(smiles: str) -> str:
    """Return an SVG of `smiles`, which is blank if it is invalid or too large to be legible."""
    from rdkit.Chem.Draw import rdMolDraw2D

    with configure_rdkit():
        canvas, molecule = rdMolDraw2D.MolDraw2DSVG(240, 170), parse_smiles(smiles)
    if not isinstance(molecule, str) and molecule.GetNumAtoms() <= MAX_DRAWN_ATOMS:
        rdMolDraw2D.PrepareAndDrawMolecule(canvas, molecule)
    canvas.FinishDrawing()
    return canvas.GetDrawingText()


def _read_chunk(smiles: Sequence[str | None], scaffolds: bool, version: int) -> tuple[Any, ...]:
    from rdkit import Chem

    parsed = [parse_smiles(text, version) for text in smiles]
    molecules = [Chem.Mol() if isinstance(item, str) else item for item in parsed]
    canonical = list(map(Chem.MolToSmiles, molecules))
    scaffold_smiles = list(map(_compute_scaffold, molecules)) if scaffolds else []
    for molecule, text in zip(molecules, canonical, strict=True):
        if version > 1 and any(mark in text for mark in "@/\\"):
            _assign_cip_labels(molecule)
    # By index, because RDKit's own iterators are many times slower.
    atoms = [m.GetAtomWithIdx(i) for m in molecules for i in range(m.GetNumAtoms())]
    bonds = [m.GetBondWithIdx(i) for m in molecules for i in range(m.GetNumBonds())]
    types = _one_hot(_map_ints(Chem.Bond.GetBondType, bonds), [*BOND_TYPES.values()])
    pairs = _map_ints(Chem.Bond.GetBeginAtomIdx, bonds), _map_ints(Chem.Bond.GetEndAtomIdx, bonds)
    flags = [_map_ints(flag, bonds) for flag in (Chem.Bond.GetIsConjugated, Chem.Bond.IsInRing)]
    return (
        [item if isinstance(item, str) else None for item in parsed],
        canonical,
        scaffold_smiles,
        _compute_fingerprints(molecules),
        _map_ints(Chem.Mol.GetNumAtoms, molecules),
        _map_ints(Chem.Mol.GetNumBonds, molecules),
        np.column_stack(pairs),
        np.where(types.any(1), types.argmax(1), 0),
        _stack_columns(*_encode_atoms(atoms, version), *_encode_atom_context(molecules)),
        _stack_columns(types, *flags, _encode_stereo(bonds, version)),
        _compute_descriptors(molecules),
    )


def _assign_cip_labels(molecule: Any) -> None:
    """Assign labels by the full CIP rules, which mark a ring's cis and trans isomers r and s."""
    from rdkit.Chem import AssignStereochemistry, rdCIPLabeler

    try:
        rdCIPLabeler.AssignCIPLabels(molecule, maxRecursiveIterations=MAX_CIP_ITERATIONS)
    except RuntimeError:  # The search is exponential for some cages: use the approximate rules.
        AssignStereochemistry(molecule, cleanIt=True, force=True)


def _get_cip_code(atom_or_bond: Any) -> int:
    """Return the code point of the CIP label of `atom_or_bond`, or 0 if it has none."""
    return atom_or_bond.HasProp("_CIPCode") and ord(atom_or_bond.GetProp("_CIPCode")[0])


def _map_ints(getter: Callable[[Any], Any], items: list[Any]) -> np.ndarray:
    return np.fromiter(map(getter, items), np.int64, len(items))


def _one_hot(values: np.ndarray, choices: Sequence[int]) -> np.ndarray:
    return values[:, None] == np.array(choices)


def _stack_columns(*columns: np.ndarray) -> np.ndarray:
    return np.column_stack([column.astype(np.float32) for column in columns])


def _encode_atoms(atoms: list[Any], version: int) -> list[np.ndarray]:
    from rdkit.Chem import Atom

    numbers = _map_ints(Atom.GetAtomicNum, atoms)
    element = _one_hot(numbers, ELEMENTS)
    # R and S, unlike the @ marks of SMILES, do not depend on the order of the neighbours.
    cip_codes = list(b"RS" if version == 1 else b"RSrs")
    return [
        element,
        np.logical_not(element.any(1)),
        numbers / 40,
        _one_hot(_map_ints(Atom.GetDegree, atoms).clip(max=4), range(5)),
        _one_hot(_map_ints(Atom.GetTotalNumHs, atoms).clip(max=3), range(4)),
        _one_hot(np.sign(_map_ints(Atom.GetFormalCharge, atoms)), (-1, 1)),
        _one_hot(_map_ints(Atom.GetHybridization, atoms), HYBRIDIZATIONS),
        _one_hot(_map_ints(_get_cip_code, atoms), cip_codes),
        _map_ints(Atom.GetIsAromatic, atoms),
    ]


def _encode_atom_context(molecules: list[Any]) -> list[np.ndarray]:
    """Encode each atom's ring sizes, and its contributions to logP, refractivity and TPSA."""
    from rdkit.Chem import rdMolDescriptors

    rings = np.zeros((sum(m.GetNumAtoms() for m in molecules), len(RING_SIZES) + 1))
    crippen, polar, offset = [], [], 0
    for molecule in (molecule for molecule in molecules if molecule.GetNumAtoms()):
        for ring in molecule.GetRingInfo().AtomRings():
            rings[np.add(ring, offset), min(len(ring) - RING_SIZES[0], len(RING_SIZES))] += 1
        crippen += rdMolDescriptors._CalcCrippenContribs(molecule)
        polar += rdMolDescriptors._CalcTPSAContribs(molecule)
        offset += molecule.GetNumAtoms()
    return [rings, np.reshape(crippen, (-1, 2)) * [2, 0.2], np.array(polar) / 15]


def _encode_stereo(bonds: list[Any], version: int) -> np.ndarray:
    """Return two indicators for each of `bonds`: E and Z configuration."""
    from rdkit.Chem import Bond, BondStereo

    stereo = _map_ints(Bond.GetStereo, bonds)
    geometry = _one_hot(stereo, (BondStereo.STEREOE, BondStereo.STEREOZ))
    if version > 1:  # The CIP labeller moves E and Z to a property.
        for index in np.flatnonzero(stereo > int(BondStereo.STEREOZ)):
            code = chr(_get_cip_code(bonds[index])).upper()
            geometry[index] = code == "E", code == "Z"
    return geometry


def _compute_descriptors(molecules: list[Any]) -> np.ndarray:
    from rdkit.Chem import MolFromSmiles, rdMolDescriptors

    methane = MolFromSmiles("C")  # Replaces invalid molecules, and gives an empty batch its width.
    valid = [m if m.GetNumAtoms() else methane for m in molecules] or [methane]
    matrix = np.column_stack([list(map(getattr(rdMolDescriptors, n), valid)) for n in DESCRIPTORS])
    # Rounding removes the floating-point error that depends on the order of the atoms.
    return np.where(np.isfinite(matrix), matrix, 0)[: len(molecules)].round(6).astype(np.float32)


def _compute_fingerprints(molecules: list[Any]) -> sparse.csr_array:
    """Compute Morgan count fingerprints of radius 2, concatenated with the MACCS keys."""
    from rdkit.Chem import rdFingerprintGenerator, rdMolDescriptors

    morgan = rdFingerprintGenerator.GetMorganGenerator(radius=2, fpSize=MORGAN_BITS)

    def count_substructures(molecule: Any) -> dict[int, int]:
        keys = rdMolDescriptors.GetMACCSKeysFingerprint(molecule).ToBitString()
        hashed = morgan.GetCountFingerprint(molecule).GetNonzeroElements()
        return hashed | {index: 1 for index, bit in enumerate(keys, MORGAN_BITS) if bit == "1"}

    counts = [count_substructures(m) if m.GetNumAtoms() else {} for m in molecules]
    values = np.fromiter(chain.from_iterable(map(dict.values, counts)), np.float32)
    indices = np.fromiter(chain.from_iterable(counts), np.int32)
    indptr = np.cumsum([0, *map(len, counts)])
    return sparse.csr_array((values, indices, indptr), (len(counts), MORGAN_BITS + MACCS_BITS))


def _compute_scaffold(molecule: Any) -> str:
    """Return the Bemis-Murcko scaffold of `molecule` as SMILES, or "" if it has no ring."""
    from rdkit.Chem.Scaffolds import MurckoScaffold

    return MurckoScaffold.MurckoScaffoldSmiles(mol=molecule) if molecule.GetNumAtoms() else ""
