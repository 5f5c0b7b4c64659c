"""Tests of `GraphPredictor` on molecules that are read from SMILES strings."""

import sys

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from rdkit import Chem

import khop
from khop.preprocessing.molecules import read_molecules
from tests.tasks.graphs.datasets import fit_model, get_float_values, make_molecules

TABLE = make_molecules()["graphs"]


@pytest.fixture(scope="module")
def model():
    return fit_model({"graphs": TABLE}, epochs=10)


def predict_smiles(model, smiles):
    return model.predict(khop.read(graphs={"smiles": smiles, "row": range(len(smiles))}))


@pytest.mark.parametrize(
    "smiles",
    [
        "C[C@H](N)C(=O)O",
        "C/C=C\\c1ccc2[nH]ccc2c1",
        "CC(=O)[O-].[Na+]",
        "C1C2CC3CC1CC(C2)C3",
        "C[C@@H]1CC[C@H](O)CC1",
    ],
)
def test_equivalent_smiles_give_equal_predictions(model, smiles):
    molecule = Chem.MolFromSmiles(smiles)
    variants = [f" {smiles} ", *Chem.MolToRandomSmilesVect(molecule, 6, randomSeed=1)]
    variants.append(Chem.MolToSmiles(Chem.AddHs(molecule), kekuleSmiles=True))
    predictions = get_float_values(predict_smiles(model, variants))
    assert_allclose(predictions, predictions[:1].repeat(len(predictions), 0), atol=1e-5)


def test_enantiomers_and_geometric_isomers_have_different_features():
    parsed = read_molecules(["C[C@H](N)O", "C[C@@H](N)O", "C/C=C/C", "C/C=C\\C"])
    assert (parsed.nodes[:4] != parsed.nodes[4:8]).any()
    assert (parsed.edges[12:18] != parsed.edges[18:]).any()


def test_invalid_smiles_keep_their_rows_and_report_the_cause(model):
    smiles = ["C1CC", "CCO", "C(C)(C)(C)(C)C", None, "CC O", "CCé", "[Pt]", "*C"]
    table = predict_smiles(model, smiles)
    assert table.columns == ["smiles", "label_predicted", "problem"]
    assert table["smiles"].to_list() == smiles
    assert table["label_predicted"].is_finite().arg_true().to_list() == [1, 6, 7]
    keywords = ["valid", "valence", "empty", "valid", "character"]
    for problem, keyword in zip(table["problem"].drop_nulls(), keywords, strict=True):
        assert keyword in problem
    assert predict_smiles(model, ["?"])["label_predicted"].to_list() == [None]
    assert model.embed(khop.read(graphs={"smiles": ["?", "C"]}))["embedding"].null_count() == 1


def test_invalid_smiles_are_excluded_from_all_splits():
    table = TABLE.with_columns(pl.col("smiles").replace(TABLE["smiles"][:5], "invalid"))
    model = fit_model({"graphs": table})
    assert model.split_.is_null().arg_true().to_list() == [0, 1, 2, 3, 4]
    assert "no molecule in 5 rows" in model.notes_[0]


def test_extra_columns_are_used_only_if_listed_in_features():
    table = TABLE.with_columns(extra=pl.col("label") * 2, name=pl.col("smiles") + "!")
    without_feature = fit_model({"graphs": table}, id="name", features=[])
    with_feature = fit_model({"graphs": table}, id="name", features=["extra"])
    assert without_feature.predictions_["name"].equals(table["name"])
    permuted_data = khop.read(graphs=table.with_columns(pl.col("extra").reverse()))
    assert without_feature.predict(permuted_data).equals(without_feature.predictions_)
    assert not with_feature.predict(permuted_data).equals(with_feature.predictions_)


def test_multiple_labels_may_have_missing_values():
    is_missing = pl.int_range(pl.len()) % 3 == 0
    table = TABLE.with_columns(
        oxygen=pl.when(is_missing).then(None).otherwise(pl.col("label") > 1),
        ring=pl.when(~is_missing).then(pl.col("smiles").str.contains("c")),
    )
    model = fit_model({"graphs": table}, label=["oxygen", "ring"], epochs=20, lr=0.01)
    assert model.predictions_["ring_probability_true"].null_count() == 0
    assert min(metrics["roc_auc"] for metrics in model.metrics_["test"].values()) > 0.9
    assert set(model.metrics_["baselines"]) == {"constant", "fingerprints"}


def test_scaffold_split_has_disjoint_scaffolds():
    scaffolds = read_molecules(TABLE["smiles"].to_list(), scaffolds=True).scaffolds
    splits = [
        fit_model({"graphs": TABLE}, scaffold_split=True, epochs=1, seed=seed).split_
        for seed in (0, 1)
    ]
    for split in splits:
        assert pl.DataFrame([scaffolds, split]).n_unique() == scaffolds.n_unique()
        assert np.unique(split, return_counts=True)[1].tolist() == [8, 64, 8]
    assert not splits[0].equals(splits[1])


def test_missing_rdkit_raises_with_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "rdkit", None)
    with pytest.raises(khop.KhopError, match="pip install rdkit"):
        fit_model({"graphs": TABLE})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"smiles": "split", "ignore": "split"}, "row 0, column 'split'.*is not a molecule"),
        ({"smiles": "smile"}, "Did you mean 'smiles'"),
        ({"features": "label"}, "is a label"),
        ({"model": "gct"}, "is for records"),
        ({"weight": "label"}, "--weight needs --edges"),
        ({"scaffold_split": True, "split": "split"}, "Choose one"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(khop.KhopError, match=message):
        fit_model({"graphs": TABLE}, **options)


def test_esol_rmse_is_below_the_threshold(datasets):
    data = khop.read(graphs=datasets / "esol" / "delaney-processed.csv")
    label = "measured log solubility in mols per litre"
    model = khop.GraphPredictor(label=label, hidden=32, epochs=10, effort="quick").fit(data)
    assert model.metrics_["test"]["rmse"] < 0.8


def test_equivalent_smiles_are_in_the_same_split():
    table = make_molecules()["graphs"].drop("split")
    variants = [Chem.MolToSmiles(Chem.MolFromSmiles(s), rootedAtAtom=2) for s in table["smiles"]]
    duplicated = pl.concat([table, table.with_columns(smiles=pl.Series(variants)), table[:1]])
    model = fit_model({"graphs": duplicated}, epochs=1)
    splits = model.split_.to_list()
    assert splits[:80] == splits[80:160] == fit_model({"graphs": table}, epochs=1).split_.to_list()
    assert len(khop.nearest(model.embed(khop.read(graphs=duplicated)), table["smiles"][0], 3)) == 3
