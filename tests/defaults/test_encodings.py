"""A text file is decoded correctly, or raises an error that names the cause and --encoding."""

import polars as pl
import pytest

import khop
from khop.cli import run
from tests.defaults.reading import read_edges, write_file

WINDOWS_1252_STRINGS = [
    *("Zoë", "Zoë’s €", "£5 £7", "5°C µg m² ½", "città però così", "naïve “quoted” – dash…"),
    *("„Gruß“ Straße", "¿Qué? ¡Sí!", "Ærø", "Þórður", "© ® ™", "é", "ÉCOLE ÎLE", "Œuvre cœur"),
    *("Škoda", "ação não", "«\xa0été\xa0»", "SÃO JOÃO", "Hämäläinen", "“café”", "€€€", "nº 1ª"),
]
UNDETECTED_ENCODINGS = [
    ("cp1251", ["Иван", "Москва"]),
    ("cp1251", ["да", "нет"]),
    ("koi8-r", ["Москва", "Bob"]),
    ("shift_jis", ["東京", "山田太郎"]),
    ("shift_jis", ["山田", "Bob"]),
    ("shift_jis", ["さくら", "テスト"]),
    ("shift_jis", ["男", "女"]),
    ("gbk", ["北京", "上海"]),
    ("cp949", ["서울", "부산"]),
    ("cp1253", ["Αθήνα", "Bob"]),
    ("cp1250", ["Łódź", "Wałęsa", "Kraków"]),
    ("mac_roman", ["José", "Müller"]),
    ("utf-16-le", ["Zoë", "Bob"]),
    ("utf-16-be", ["Иван", "Bob"]),
]
HEADER = "source,target\n"


def create_rows(names, row_count=200):
    return "".join(f"n{index},{names[index % len(names)]}\n" for index in range(row_count))


@pytest.fixture(params=["read", "prepare"])
def load_targets(request, tmp_path, monkeypatch):
    """Return a function that loads an edge file's unique targets, whole or in small blocks."""
    monkeypatch.setattr("khop.io.files.BLOCK_SIZE", 1000)

    def load_targets(content, **options):
        path = write_file(tmp_path, "edges.csv", content)
        if request.param == "read":
            return set(read_edges(path, **options)["target"])
        store = khop.prepare(path, out=tmp_path / "store", force=True, **options)
        return set(store.load_into_memory().edges.frame["target"])

    return load_targets


@pytest.mark.parametrize("name", WINDOWS_1252_STRINGS)
def test_windows_1252_is_read(name, tmp_path):
    path = write_file(tmp_path, "edges.csv", f"{HEADER}a,{name}\n".encode("cp1252"))
    assert read_edges(path)[0, "target"] == name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_non_ascii_character_after_the_first_block_is_decoded(encoding, load_targets):
    text = HEADER + create_rows(["Bob"]) + create_rows(["Zoë"])
    assert load_targets(text.encode(encoding)) == {"Bob", "Zoë"}


@pytest.mark.parametrize(("encoding", "names"), UNDETECTED_ENCODINGS)
def test_undetected_encoding_requires_the_encoding_option(encoding, names, load_targets):
    content = (HEADER + create_rows(names)).encode(encoding)
    with pytest.raises(khop.DataError, match=r"edges\.csv cannot be read: .*--encoding"):
        load_targets(content)
    assert load_targets(content, encoding=encoding) == set(names)


@pytest.mark.parametrize("name", ["Zoë", "Иван", "東京", "it’s", "👍", "Łódź"])
@pytest.mark.parametrize("last_row", [b"x,Zo\xeb\n", b"x,Zo\xc3", b"x,\xe2\x80"])
def test_invalid_utf_8_error_reports_the_line_number(name, last_row, load_targets):
    with pytest.raises(khop.DataError, match=r"UTF-8, but line 202 .*--encoding"):
        load_targets((HEADER + create_rows([name])).encode() + last_row)


def test_utf_8_after_windows_1252_is_rejected(load_targets):
    content = (HEADER + create_rows(["Zoë"])).encode("cp1252") + "x,Zoë\n".encode()
    with pytest.raises(khop.DataError, match=r"UTF-8.*--encoding"):
        load_targets(content)


@pytest.mark.parametrize("content", [b"source,target\na,Zo\xc3", HEADER.encode("utf-16")[:-1]])
def test_truncated_single_non_ascii_character_is_rejected(content, load_targets):
    with pytest.raises(khop.DataError, match=r"truncated character.*--encoding"):
        load_targets(content)


def test_encoding_option_does_not_override_utf_8(load_targets):
    assert load_targets(f"{HEADER}a,Иван\n".encode(), encoding="cp1251") == {"Иван"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_concatenated_files_with_byte_order_marks(encoding, load_targets):
    texts = [(HEADER + create_rows([name])).replace("\n", "\r\n") for name in ("Zoë", "Bob")]
    assert load_targets(b"".join(text.encode(encoding) for text in texts)) == {"Zoë", "Bob"}


@pytest.mark.parametrize("encoding", ["klingon", "base64", ""])
def test_unknown_encoding_is_rejected(encoding):
    with pytest.raises(khop.OptionError, match="is not a text encoding"):
        khop.read({"source": [1], "target": [2]}, encoding=encoding)


def test_commands_accept_the_encoding_option(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ids = [f"Иван{index}" for index in range(20)]
    edges = pl.DataFrame({"source": ids, "target": ids[1:] + ids[:1]})
    nodes = pl.DataFrame({"id": ids, "x": range(20), "label": ["да", "нет"] * 10})
    for name, frame in ("edges.csv", edges), ("nodes.csv", nodes):
        write_file(tmp_path, name, frame.write_csv().encode("cp1251"))
    tables = ["--edges", "edges.csv", "--nodes", "nodes.csv", "--encoding", "cp1251"]
    for command in (
        "inspect --label label",
        "fit nodes --label label --model gcn --epochs 1 --out run",
        "predict run --out out.csv",
        "predict run --only nodes.csv --out only.csv",
        "predict run --pairs edges.csv --out pairs.csv",
        "prepare --label label --out store",
    ):
        assert run([*command.split(), *tables]) == 0
    for name in "out.csv", "only.csv", "pairs.csv":
        assert pl.read_csv(name).to_series().to_list() == ids
