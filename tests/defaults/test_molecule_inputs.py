"""SMILES variants, stereochemistry and column names of molecules."""

from itertools import product

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from rdkit import Chem

import khop
from khop.cli import run

FUNCTIONAL_GROUPS = ["O", "N", "F", "Cl", "Br", "OC", "S", "C#N"]
CHAINS = ["CC", "CCC", "CCCC", "CCO", "CCN"]
CIS, TRANS = "C[C@H]1CC[C@@H](O)CC1", "C[C@H]1CC[C@H](O)CC1"


def make_isomers():
    rows = []
    for chain, group, (chirality, label) in product(
        CHAINS, FUNCTIONAL_GROUPS, [("@", 0.1), ("@@", 5.2)]
    ):
        rows.append((f"{chain}[C{chirality}H](C){group}", label))
        rows.append((f"{chain}[C@H]1CC[C{chirality}H]({group})CC1", label))
    return pl.DataFrame(rows, ["mol", "activity"], orient="row")


@pytest.fixture(scope="module")
def model():
    predictor = khop.GraphPredictor(effort="quick", hidden=32, epochs=20, lr=0.005, threads=1)
    return predictor.fit(khop.read(graphs=make_isomers()))


def predict_smiles(model, smiles):
    return model.predict(khop.read(graphs={"mol": smiles}))["activity_predicted"].to_numpy()


def add_atom_maps(molecule):
    molecule = Chem.Mol(molecule)
    for atom in molecule.GetAtoms():
        atom.SetAtomMapNum(molecule.GetNumAtoms() - atom.GetIdx())
    return Chem.MolToSmiles(molecule)


@pytest.mark.parametrize(
    "smiles", ["CC[C@H](C)O", CIS, "C/C=C\\c1ccc2[nH]ccc2c1", "C1CC[C@H]2CCCC[C@@H]2C1"]
)
def test_smiles_variants_of_one_molecule_get_equal_predictions(model, smiles):
    molecule = Chem.MolFromSmiles(smiles)
    smiles_variants = [
        smiles,
        add_atom_maps(molecule),
        add_atom_maps(Chem.AddHs(molecule)),
        Chem.MolToSmiles(Chem.AddHs(molecule), kekuleSmiles=True),
        *Chem.MolToRandomSmilesVect(molecule, 4, randomSeed=1),
    ]
    predicted = predict_smiles(model, smiles_variants)
    assert_allclose(predicted, predicted[0], atol=1e-4)


def test_atom_maps_create_no_stereocentre(model):
    plain, mapped = predict_smiles(model, ["CC(C)O", "[CH3:1][C@H:2]([CH3:3])[OH:4]"])
    assert mapped == pytest.approx(plain, abs=1e-4)


def test_ring_cis_and_trans_isomers_get_different_predictions(model):
    cis, trans = predict_smiles(model, [CIS, TRANS])
    assert cis - trans > 1


def test_stereo_perception_setting_has_no_effect_and_is_restored(model, monkeypatch):
    smiles = ["CC[C@H](C)O", "CC[C@@H](C)O", "C/C=C/C", "C/C=C\\C", CIS, TRANS]
    expected = predict_smiles(model, smiles)
    assert len(set(expected)) == len(smiles)
    monkeypatch.setenv("RDK_USE_LEGACY_STEREO_PERCEPTION", "0")
    assert (predict_smiles(model, smiles) == expected).all()
    assert not Chem.GetUseLegacyStereoPerception()


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("new.smi", "CCO m1\nCCN m2\n"),
        ("new.smi", "CCO\nCCN\n"),
        ("new.csv", "name,structure\nm1,CCO\nm2,CCN\n"),
        ("new.csv", ",SMILES\n0,CCO\n1,CCN\n"),
    ],
)
def test_predict_finds_the_smiles_column_under_any_name(model, file_name, text, tmp_path):
    model.save(tmp_path / "run")
    (path := tmp_path / file_name).write_text(text)
    output = tmp_path / "predicted.csv"
    assert run(["predict", f"{tmp_path}/run", "--graphs", str(path), "--out", str(output)]) == 0
    expected = predict_smiles(model, ["CCO", "CCN"])
    assert_allclose(pl.read_csv(output)["activity_predicted"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"name": ["m1", "m2"]}, "no column holds SMILES"),
        ({"reactant": ["CCO", "CCN"], "product": ["CC=O", "CC#N"]}, "all hold SMILES"),
    ],
)
def test_predict_errors_mention_no_fit_option(model, columns, message):
    with pytest.raises(khop.DataError, match=message) as raised:
        model.predict(khop.read(graphs=columns))
    assert "--" not in str(raised.value)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"smiles": ["CCO", "CCN"]}, "no label column"),
        ({"smiles": ["CCO", "CCN"], "name": ["m1", "m2"]}, "no label column"),
        ({"smiles": ["CCO", "CCN"], "a": [1, 2], "b": [1, 2]}, "--label: one of 'a', 'b'"),
        ({"name": ["m1", "m2"], "y": [1, 2]}, "none of its columns.*holds SMILES"),
    ],
)
def test_fit_errors_report_the_cause(columns, message):
    with pytest.raises(khop.DataError, match=message):
        khop.GraphPredictor().fit(khop.read(graphs=columns))


def test_y_argument_error_mentions_the_graph_table():
    with pytest.raises(khop.OptionError, match="table of graphs"):
        khop.GraphPredictor().fit(khop.read(graphs={"smiles": ["CCO", "CCN"]}), np.ones(2))


def test_atom_mapped_duplicates_stay_in_one_split():
    table = make_isomers().head(60)
    mapped = [add_atom_maps(Chem.MolFromSmiles(smiles)) for smiles in table["mol"]]
    both = pl.concat([table, table.with_columns(mol=pl.Series(mapped))])
    predictor = khop.GraphPredictor(model="gin", hidden=8, epochs=1, threads=1)
    split = predictor.fit(khop.read(graphs=both)).split_
    assert split[:60].equals(split[60:])
