import bz2
import gzip
import io
import lzma
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import deap_nets as dn
from deap_nets.data import files

HEADER = "petal length,città,weight,Species"
ROWS = [
    f"{1 + n / 8},{('Köln', 'São Paulo')[n % 2]},{1000 + 37 * n},{('rosé', 'iris', 'None')[n % 3]}"
    for n in range(30)
]
CLEAN = "\n".join([HEADER, *ROWS, ""])
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")

SAVED = {
    "semicolons and decimal commas": EUROPEAN.encode(),
    "grouped thousands": EUROPEAN.replace(";1", ";1.").replace(";2", ";2.").encode(),
    "quoted thousands": "\n".join(
        [
            HEADER,
            *(",".join([a, b, f'"{int(c):,}"', d]) for a, b, c, d in (r.split(",") for r in ROWS)),
        ]
    ).encode(),
    "totals": f"{CLEAN}Total,,{sum(1000 + 37 * n for n in range(30))},\n".encode(),
    "currency": CLEAN.replace(",1", ",$1").encode(),
    "no-break space": CLEAN.replace("São Paulo", "São\u00a0Paulo", 1).encode(),
    "tabs": CLEAN.replace(",", "\t").encode(),
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "windows": EUROPEAN.encode("cp1252"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "header case and spaces": CLEAN.replace(
        HEADER, " Petal_Length , CITTÀ,weight , species "
    ).encode(),
    "padded cells": CLEAN.replace(",", " , ").encode(),
    "empty rows": CLEAN.replace("iris\n", "iris\n\n,,,\n  \n").encode(),
    "title": f"Flowers, measured in May\n\n{CLEAN}".encode(),
    "padded title": f"Flowers;;;\n;;;\n{EUROPEAN}".encode(),
    "separator line": f"sep=;\n{EUROPEAN}".encode(),
    "trailing separators": CLEAN.replace("\n", ",\n").encode(),
    "row numbers": "\n".join(
        [f",{HEADER}", *(f"{n},{row}" for n, row in enumerate(ROWS))]
    ).encode(),
}


@pytest.fixture
def load(tmp_path):
    def read(content, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return dn.load_data(path, **{"target": "species", **options})

    return read


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_saved_table_equals_the_clean_one(load, content, tmp_path):
    clean = load(CLEAN)
    expected = clean.transform(tmp_path / "table.csv")
    saved = load(content)
    assert saved.classes == clean.classes == ["None", "iris", "rosé"]
    assert saved.train.x.equal(clean.train.x)
    assert saved.train.y.equal(clean.train.y)
    assert clean.transform(tmp_path / "table.csv").equal(expected)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("Title\n\n" + CLEAN.replace("1037", "inf"), {}, "row 5, column 'weight' .* 'inf'"),
        (CLEAN.replace("1037", "1037 kg"), {}, "row 3, column 'weight' .* '1037 kg'"),
        (CLEAN, {"target": ["weight", "species"]}, "'Species' is not"),
        ("1 cm,3,4,a" + "\n1,2,5,b" * 20, {"target": 4}, "row 1, .* '1 cm'"),
        (CLEAN, {"target": 5}, "position from 1 to 4"),
        ("\n".join(ROWS), {}, "no header.* first, last"),
        ("\n".join(ROWS), {"target": None}, "no header: give first, last"),
        ("a,species\n1,NA\n2,\n", {}, "No row .* has a target"),
        (CLEAN.replace("Köln", '"Köln, Süd', 1), {}, "unpaired quotation mark"),
        (CLEAN.replace("1037", "10,37"), {}, "row 3 has more cells"),
        (CLEAN.replace("weight", "Petal Length"), {}, "two columns"),
        (CLEAN, {"target": "specie"}, "Did you mean 'Species'"),
        (CLEAN, {"target": None}, "--target"),
        (CLEAN, {"target": "weight", "task": "classification"}, "30 classes in 30 rows"),
        (CLEAN.replace("1037,iris", "1037,Iris"), {}, "row 3, .* 'Iris', and other rows 'iris'"),
        (CLEAN, {"task": "regression"}, "not a number"),
        (HEADER, {}, "no rows|as a table"),
        ("", {}, "empty"),
        (b"PK\x03\x04\x00\x00\x08\x00\x81\x8d", {}, "not text"),
        (
            "id,species\n" + "".join(f"row{n},{n % 2}\n" for n in range(60)),
            {},
            "Left out: id.*--keep",
        ),
        ("a;species\n" + "".join(f"1,{200 + n};{n % 2}\n" for n in range(30)), {}, "ambiguous"),
    ],
)
def test_a_bad_table_names_the_cause(load, content, options, message):
    with pytest.raises(dn.InputError, match=message):
        load(content, **options)


def test_a_late_placeholder_in_a_long_column_is_a_missing_value(load):
    data = load("a;species\n" + "1,5;0\n2,5;1\n" * 150_000 + "-;0\n")
    assert data.transform.numbers["a"] == pytest.approx((2, 0.5), abs=0.01)


def test_the_decimal_option_resolves_an_ambiguous_table(load):
    content = "a;species\n" + "".join(f"1,{200 + n};{n % 2}\n" for n in range(30))
    means = [load(content, decimal=mark).transform.numbers["a"][0] for mark in ",."]
    assert means == pytest.approx([1.215, 1215], rel=0.01)


def test_labels_keep_their_spelling_and_measurements_their_unit(load, tmp_path):
    codes = load(CLEAN.replace("rosé", "007").replace("iris", "7").replace("None", "-1"))
    assert codes.classes == ["-1", "007", "7"]
    result = dn.evolve(
        "linear", load(CLEAN, target="petal length", drop=["species"]), generations=200
    )
    assert result.predict(tmp_path / "table.csv") == pytest.approx(
        [1 + n / 8 for n in range(30)], abs=0.05
    )


def test_one_files_decimal_mark_does_not_decide_anothers(load, tmp_path):
    transform, path = load(EUROPEAN).transform, tmp_path / "new.csv"
    expected = transform({"petal length": [1.125], "città": ["Köln"], "weight": [1000]})
    path.write_text("petal length,città,weight\n1.125,Köln,1000\n", encoding="utf-8")
    assert transform(path).equal(expected)
    path.write_text("petal length;città;weight\n1.125;Köln;1000\n", encoding="utf-8")
    with pytest.raises(dn.InputError, match="ambiguous"):
        transform(path)


def count_rows(data):
    return sum(len(split.x) for split in data.splits.values())


def add_label(**columns):
    frame = pd.DataFrame(columns)
    return frame.assign(label=np.arange(len(frame)) % 2)


@pytest.mark.parametrize("marker", ["", "NA", "n/a", "?", "NULL"])
def test_missing_values_are_imputed_from_the_training_rows(load, marker):
    content = CLEAN.replace("1037", marker).replace("Köln", marker, 1)
    data = load(content)
    assert count_rows(data) == 30
    assert data.notes == ["Imputed 2 missing values from the training rows: città (1), weight (1)."]
    # The split depends on the labels alone, so the clean table shows which rows train.
    clean = load(CLEAN)
    mean, scale = clean.transform.numbers["weight"]
    weights = (clean.train.x[:, 1].numpy() * scale + mean).round()
    known = {"petal length": [2], "weight": [np.median(weights[weights != 1037])]}
    cities = [("Köln", "São Paulo")[int(n)] for n in (weights[weights != 1000] - 1000) / 37 % 2]
    known["città"] = pd.Series(cities).mode()[:1]
    queried = {"petal length": [2], "weight": [np.nan], "città": [None]}
    assert data.transform(queried).equal(data.transform(known))


def test_a_column_that_is_mostly_missing_keeps_its_signal():
    frame = add_label(ticked=["x", None] * 30, size=[np.nan, 3.0] * 30, nothing=np.nan)
    data = dn.load_data(frame)
    assert data.train.x[:, -2].equal(data.train.y.float())
    assert data.train.x[:, -1].equal(1 - data.train.y.float())
    assert data.notes[1] == "Left out: nothing (empty)."


@pytest.mark.parametrize("marker", ["", "NA"])
def test_rows_without_a_target_are_left_out_and_counted(load, marker):
    data = load(CLEAN.replace("iris", marker, 3))
    assert (count_rows(data), data.classes) == (27, ["None", "iris", "rosé"])
    assert data.notes == ["Left out 3 rows without a target."]


@pytest.mark.parametrize(
    ("labels", "dtype"),
    [
        ([False, True], object),
        ([False, True], "boolean"),
        ([False, True], "category"),
        ([3, 8], "Int64"),
        ([3, 8], "category"),
        ([0.5, 1.5], "category"),
        (["a", "b"], None),
    ],
)
def test_a_frames_labels_keep_their_type(labels, dtype):
    y, x = pd.Series([*labels * 10, None], dtype=dtype), pd.DataFrame({"a": np.arange(21) / 2})
    for source in (x.assign(label=y), (x, y), x.assign(label=y)[:20].astype({"label": y.dtype})):
        data = dn.load_data(source)
        assert (count_rows(data), repr(data.classes)) == (20, repr(labels))


@pytest.mark.parametrize(
    ("trained", "queried"),
    [
        ([False, True], [0, 1]),
        ([False, True], [0.0, 1.0]),
        ([False, True], ["FALSE", "TRUE"]),
        (pd.Categorical([1, 2]), [1.0, 2.0]),
        (pd.Categorical([1.0, 2.0]), [1, 2]),
        (pd.Categorical([0, 1]), [False, True]),
        ([0, 1], ["False", "True"]),
    ],
)
def test_a_value_is_known_in_any_type(trained, queried):
    transform = dn.load_data(add_label(a=pd.Series(trained).repeat(10))).transform
    assert transform({"a": queried}).equal(transform({"a": trained}))


@pytest.mark.parametrize("target", ["last", 4, "4"])
def test_a_table_without_a_header_equals_the_one_with(load, target):
    bare, clean = load("\n".join(ROWS), target=target), load(CLEAN, target=target)
    assert bare.train.x.equal(clean.train.x)
    assert bare.train.y.equal(clean.train.y)


@pytest.mark.parametrize(
    ("first", "has_header"),
    [
        ("7.5,2.5,9.5,4.5,1", False),
        (",,,4.5,1", False),
        ("NA,?,9.5,4.5,1", False),
        ("0,1,2,3,4", True),
        ("400,410,420,430,kind", True),
        ("2019,2020,2021,2022,2023", True),
    ],
)
def test_a_first_row_of_numbers(load, first, has_header):
    values = np.random.default_rng(0).normal(size=(30, 4)).round(2)
    rows = [",".join(map(str, [*row, n % 2])) for n, row in enumerate(values)]
    assert count_rows(load("\n".join([first, *rows]), target="last")) == 31 - has_header


def test_a_target_that_is_named_by_a_year_shows_the_header(load):
    rows = "".join(f"{'ab'[n % 2]},{n / 4},{n / 8}\n" for n in range(30))
    assert count_rows(load("land,2019,2020\n" + rows, target=2020)) == 30


def test_a_table_of_text_alone_shows_whether_it_has_a_header(load, tmp_path):
    rows = "".join(f"{'ep'[n % 2]},{'xbs'[n % 3]},{'tf'[n % 4 // 2]}\n" for n in range(30))
    assert count_rows(load("edible,cap,bruises\n" + rows, target="first")) == 30
    assert count_rows(load("e,x,f\n" + rows, target="first", header=True)) == 30
    data = load(rows, target="first")
    (tmp_path / "new.csv").write_text("x,t\nb,f\n")
    assert (count_rows(data), len(data.transform(tmp_path / "new.csv"))) == (30, 2)


def test_predict_covers_every_row_of_a_file_without_a_header(cli):
    Path("all.csv").write_text("\n".join(ROWS), encoding="utf-8")
    bare = [row.rpartition(",")[0] for row in ROWS]
    contents = {"bare": bare, "one": bare[:1], "named": [HEADER, *ROWS]}
    contents["missing"] = ["1.5,,", "NA,NA,NA", *bare]
    quick = ("--generations", 2, "--no-figures", "--out", "run")
    assert cli("train", "--data", "all.csv", "--target", "last", *quick)[0] == 0
    expected = [line.split(",")[0] for line in cli("predict", "run", "all.csv")[1].splitlines()[1:]]
    assert len(expected) == 30
    for name, rows in contents.items():
        Path(name).write_text("\n".join(rows), encoding="utf-8")
        labels = [line.split(",")[0] for line in cli("predict", "run", name)[1].splitlines()[1:]]
        assert len(labels) == len(rows) - (name == "named")
        assert labels[-30:] == expected[: len(labels)]
    Path("short").write_text("1,2\n3,4\n")
    assert "expects 4 or 3" in cli("predict", "run", "short")[2]


TIMES = pd.Series(pd.date_range("2021-01-01 08:30", periods=120, freq="101h"))


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%d %H:%M",
        "%Y-%m-%dT%H:%M:%SZ",
        "%Y/%m/%d %I:%M %p",
        "%d/%m/%Y %H:%M",
        "%m/%d/%y %I:%M %p",
        "%d.%m.%y %H:%M",
        "%d-%b-%Y %H:%M",
        "%B %d, %Y %H:%M",
    ],
)
def test_dates_mean_the_same_in_any_spelling(spelling):
    text = TIMES.dt.strftime(spelling)
    typed, spelled = (dn.load_data(add_label(when=column)) for column in (TIMES, text))
    assert spelled.notes == ["Read as dates: when."]
    assert spelled.train.x.equal(typed.train.x)
    # The fifth of January shows no order of its own, and follows the training rows.
    assert spelled.transform({"when": text[1:2]}).equal(typed.transform({"when": TIMES[1:2]}))


def test_trends_seasons_and_weekdays_carry_over_to_unseen_dates():
    days = pd.Series(pd.date_range("2020-01-01", periods=900))
    elapsed = np.arange(900)
    y = elapsed / 300 + np.sin(2 * np.pi * elapsed / 365.25) + (days.dt.day_of_week == 5)
    data = dn.load_data(pd.DataFrame({"day": days, "label": y})[:700])
    weights = np.linalg.lstsq(data.train.x.double(), data.train.y.double(), rcond=1e-6)[0]
    predicted = data.target.decode(
        data.transform({"day": days[700:]}).double() @ torch.as_tensor(weights)
    )
    assert predicted == pytest.approx(y[700:].to_numpy(), abs=0.01)


def test_an_ambiguous_order_of_day_and_month_is_refused():
    frame = add_label(when=[f"{n % 12 + 1:02}/{n % 5 + 1:02}/2024" for n in range(40)])
    with pytest.raises(dn.InputError, match=r"'01/01/2024' may start.*--day-first"):
        dn.load_data(frame)
    for day_first, typed in ((True, "2024-02-01"), (False, "2024-01-02")):
        transform = dn.load_data(frame, day_first=day_first).transform
        assert transform({"when": ["01/02/2024"]}).equal(transform({"when": [typed]}))
    with pytest.raises(dn.InputError, match="is not a date: 'soon'"):
        transform({"when": ["soon"]})


def test_identifiers_are_excluded_and_sorted_predictors_are_not():
    n = np.arange(60)
    frame = add_label(name=[f"Mr {k}" for k in n], No=n + 1, userId=n * 37 % 101, day=n + 1)
    frame = frame.assign(store_id=n % 4, version=[f"1.2.{k % 3}" for k in n])
    data = dn.load_data(frame)
    assert [*data.transform.numbers, *data.transform.categories] == ["day", "store_id", "version"]
    assert data.notes[0].startswith("Left out: name (names or identifiers), No (numbers the rows)")
    assert len(data.transform(frame.drop(columns=["name", "No"]))) == 60
    assert "No" in dn.load_data(frame, keep="No").transform.numbers


def test_a_column_of_many_recurring_values_keeps_its_most_frequent():
    data = dn.load_data(add_label(town=[f"t{n % 1100}" for n in range(8000)] + ["top"] * 50))
    assert data.shape == (1000,)
    assert "top" in data.transform.categories["town"]


def write_zip(path, content):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("t.csv", content)
        archive.writestr("__MACOSX/._t.csv", "")


def write_workbook(path, frame):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"About": ["Flowers"]}).to_excel(book, sheet_name="About")
        frame.to_excel(book, sheet_name="Data", index=False, startrow=2)


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "csv.gz", "csv.bz2", "csv.xz", "zip"])
def test_other_formats_equal_the_csv(load, tmp_path, suffix):
    frame = pd.read_csv(io.StringIO(CLEAN), keep_default_na=False).assign(when=TIMES)
    frame["weight"] = frame["weight"].mask(frame.index == 4)
    frame.loc[7, "when"] = pd.NaT
    path, content = tmp_path / f"t.{suffix}", frame.to_csv(index=False).encode()
    if suffix == "xlsx":
        write_workbook(path, frame)
    elif suffix == "parquet":
        frame.to_parquet(path)
    elif suffix == "zip":
        write_zip(path, content)
    else:
        path.write_bytes({"gz": gzip, "bz2": bz2, "xz": lzma}[suffix[4:]].compress(content))
    clean = load(content)
    assert dn.load_data(path, target="species").compute_fingerprint() == clean.compute_fingerprint()
    assert clean.transform(path).equal(clean.transform(frame))
    path.write_bytes(path.read_bytes()[:150])
    with pytest.raises(dn.InputError, match="damaged"):
        dn.load_data(path, target="species")


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r")))
def test_valid_utf8_is_read_as_typed(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "typed.csv"
    path.write_bytes(f"a,{text}".encode())
    assert files.read_text(path).decode() == f"a,{text}"


@pytest.mark.parametrize(
    ("marks", "rows", "encoding"), [("✓✗", 4, "utf-8"), ("éè", 1000, "cp1252")]
)
def test_short_values_keep_their_letters(tmp_path, marks, rows, encoding):
    transform = dn.load_data(add_label(a=[*marks] * 10)).transform
    content = "a,b\n" + "".join(f"{marks[n % 2]},{n}\n" for n in range(rows))
    (tmp_path / "new.csv").write_bytes(content.encode(encoding))
    assert transform(tmp_path / "new.csv").equal(transform({"a": [*marks] * (rows // 2)}))


@pytest.mark.parametrize(
    "quoted_cells", [('"big', '"small'), ('"big', '5"'), ('"big', "a"), ('"a\nb"', "a")]
)
def test_quotation_marks_join_no_rows(load, quoted_cells):
    cells = dict(zip((20, 50), quoted_cells, strict=True))
    rows = [f"{n / 7}\t{cells.get(n, 'ab'[n % 2])}\t{n % 2}\n" for n in range(100)]
    assert count_rows(load("x\tnote\tspecies\n" + "".join(rows))) == 100


def test_several_targets_each_have_their_scale(cli):
    x = np.random.default_rng(0).normal(size=(60, 2))
    y = x * [1e5, 1e-3] + [3e5, 0.05]
    frame = pd.DataFrame(np.c_[x, y], columns=["a", "b", "price", "rate"])
    frame.to_csv("t.csv", index=False)
    np.savez("t.npz", x=x, y=y)
    loaded = [dn.load_data(s) for s in ("t.npz", (frame[["a", "b"]], frame[["price", "rate"]]))]
    for data in (*loaded, dn.load_data("t.csv", target=["price", "rate"])):
        assert data.train.y.std(0, correction=0).tolist() == pytest.approx([1, 1])
        assert data.target.decode(data.target.encode(y)) == pytest.approx(y)
    assert dn.load_data((x, y)).target.scale == 1
    quick = ("--generations", 200, "--no-figures", "--out", "run")
    cli("train", "--data", "t.csv", "--target", "price", "rate", *quick)
    predicted = pd.read_csv(io.StringIO(cli("predict", "run", "t.csv")[1]))
    assert list(predicted) == ["label_price", "label_rate"]
    assert (abs(predicted.to_numpy() - y).mean(0) < 0.1 * y.std(0)).all()


def test_predict_writes_utf8_in_any_locale(cli, monkeypatch):
    frame = pd.DataFrame({"a": np.arange(20) / 2, "label": ["λήψη", "ψήφος"] * 10})
    frame.to_csv("t.csv", index=False)
    dn.evolve("linear", dn.load_data(frame), generations=1, out="run")
    output = io.TextIOWrapper(io.BytesIO(), encoding="cp1252", write_through=True)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", output)
        assert cli("predict", "run", "t.csv")[0] == 0
    assert output.buffer.getvalue().decode().startswith("label,p_λήψη,p_ψήφος\n")
