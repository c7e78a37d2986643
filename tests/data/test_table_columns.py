"""Ordinary tables whose columns or dialect could be misread."""

import numpy as np
import pandas as pd
import pytest

import deap_nets as dn

INDEX = np.arange(200)
NOISE = np.random.default_rng(0).normal(size=200).round(3)
DATES = pd.date_range("2024-01-01", periods=200, name="date")
WEEKENDS = pd.DataFrame({"date": DATES, "a": NOISE, "target": 2.5 * (DATES.day_of_week > 4) + 0.1})
WEEKENDS["target"] += NOISE / 100


def score_least_squares(data):
    """Return the test R² of a linear fit, which shows whether the features hold the signal."""
    train_x, test_x = (np.c_[split.x, np.ones(len(split.x))] for split in (data.train, data.test))
    weights = np.linalg.lstsq(train_x, data.train.y.numpy(), rcond=1e-6)[0]
    y = data.test.y.numpy()
    return 1 - np.mean((test_x @ weights - y) ** 2) / y.var()


def build_frame(**columns):
    return pd.DataFrame({"a": NOISE, **columns, "label": INDEX % 2})


def test_a_sorted_predictor_is_kept():
    frame = pd.DataFrame({"dose": INDEX, "a": NOISE, "target": 0.37 * INDEX})
    assert score_least_squares(dn.load_data(frame)) > 0.999


def test_a_counter_in_a_table_sorted_by_class_needs_a_decision():
    frame = pd.DataFrame({"sample": INDEX + 1, "a": NOISE, "label": INDEX // 70})
    with pytest.raises(dn.InputError, match=r"'sample' counts the rows.*--drop.*--keep"):
        dn.load_data(frame)
    assert dn.load_data(frame, drop="sample").shape == (1,)
    assert dn.load_data(frame, keep="sample").shape == (2,)


def test_a_frequent_value_among_unique_ones_is_a_feature():
    remarks = np.where(INDEX % 4 == 0, "urgent", [f"remark {n}" for n in INDEX])
    frame = pd.DataFrame({"remark": remarks, "a": NOISE, "target": 1.5 * (INDEX % 4 == 0)})
    data = dn.load_data(frame, task="regression")
    assert score_least_squares(data) > 0.999
    assert len(data.transform(frame)) == 200


def test_the_presence_of_free_text_is_a_feature():
    remarks = [f"remark {n}" if n % 3 == 0 else None for n in INDEX]
    frame = pd.DataFrame({"remark": remarks, "a": NOISE, "target": 1.5 * (INDEX % 3 == 0)})
    assert score_least_squares(dn.load_data(frame)) > 0.999


@pytest.mark.parametrize("dtype", ["datetime64[us, Asia/Tokyo]", str])
def test_weekdays_are_those_of_the_columns_time_zone(dtype):
    times = pd.Series(pd.date_range("2024-01-01", periods=200, freq="7h", tz="Asia/Tokyo"))
    frame = pd.DataFrame({"when": times.astype(dtype), "target": 1.5 * (times.dt.day_of_week > 4)})
    data = dn.load_data(frame)
    assert score_least_squares(data) > 0.999
    assert data.transform({"when": times.dt.tz_convert("UTC")}).equal(data.transform(frame))


@pytest.fixture(scope="module")
def smoker_transform():
    return dn.load_data(build_frame(smoker=["no", "yes"] * 100)).transform


@pytest.mark.parametrize("values", [[False, True], ["N", "Y"], [0, 1], ["No", "YES"], ["f", "t"]])
def test_truth_values_match_in_any_spelling(smoker_transform, values):
    expected = smoker_transform(build_frame(smoker=["no", "yes"] * 100))
    assert smoker_transform(build_frame(smoker=values * 100)).equal(expected)


@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        ("smoker", ["nein", "ja"], r"'smoker' has 'nein'\. 200 of 200 rows .* 'no', 'yes'"),
        ("smoker", [None, None], "'smoker' is empty"),
        ("a", [np.nan, np.nan], "'a' is empty"),
    ],
)
def test_a_column_unlike_its_training_values_is_refused(smoker_transform, column, values, message):
    with pytest.raises(dn.InputError, match=message):
        smoker_transform(build_frame(smoker="no").assign(**{column: values * 100}))


def test_a_few_unknown_values_set_no_feature(smoker_transform):
    x = smoker_transform(build_frame(smoker=["former"] * 15 + ["no"] * 185))
    assert x[:, 1:].sum(dim=1).tolist() == [0] * 15 + [1] * 185


def test_a_letter_is_a_truth_value_only_in_a_boolean_column():
    transform = dn.load_data(build_frame(sex=["F", "M"] * 100)).transform
    assert transform({"a": [0], "sex": ["no"]})[0, 1:].tolist() == [0, 0]


def test_a_column_that_mixes_numbers_and_codes_is_text():
    tickets = [f"PC {n}" if n % 4 == 0 else str(3000 + n) for n in INDEX]
    data = dn.load_data(build_frame(rooms=["1", "2", "3", "4+"] * 50, ticket=tickets))
    assert data.transform.categories == {"rooms": ["1", "2", "3", "4+"]}
    assert data.notes == ["Left out: ticket (names or identifiers)."]


@pytest.mark.parametrize(
    "cells",
    [
        ["2x"] + ["1", "2", "3"] * 66 + ["1"],
        [f"{n} kg" if n % 5 == 0 else str(n) for n in INDEX],
        ["<0.5" if n % 5 == 0 else str(n / 7) for n in INDEX],
    ],
)
def test_text_among_measurements_is_an_error_unless_the_column_is_kept(cells):
    with pytest.raises(dn.InputError, match=r"row 0, column 'size' is not a number.*--keep"):
        dn.load_data(build_frame(size=cells))
    assert "size" in dn.load_data(build_frame(size=cells), keep="size").transform.categories


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize(
    "row_format",
    ["{} {} {}", "{} {} {} ", "{:>8} {:>6}   {:<4}", "'{}','{}','{}'", "'{}' '{}' '{}'"],
)
def test_spaces_and_single_quotes_equal_the_csv(tmp_path, row_format, header):
    rows = [["a", "kind", "label"]] * header
    rows += [["?" if n == 7 else NOISE[n], "xyz"[n % 3], "pq"[n % 2]] for n in INDEX]
    for name, line in {"expected.csv": "{},{},{}", "table.data": row_format}.items():
        (tmp_path / name).write_text("".join(line.format(*row) + "\n" for row in rows))
    expected = dn.load_data(tmp_path / "expected.csv", target="last")
    assert (
        dn.load_data(tmp_path / "table.data", target=3).compute_fingerprint()
        == expected.compute_fingerprint()
    )
    x = expected.transform(tmp_path / "table.data")
    assert x.equal(expected.transform(tmp_path / "expected.csv"))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["'90s", "'80s"], ["'80s", "'90s"]),
        (["O'Hare", "'t Zandt"], ["'t Zandt", "O'Hare"]),
        (["'it\\'s, a'", "'b'"], ["b", "it's, a"]),
    ],
)
def test_apostrophes_in_values_are_kept(tmp_path, cells, expected):
    rows = "".join(f"{NOISE[n]},{cells[n % 2]},{n % 2}\n" for n in INDEX)
    (tmp_path / "t.csv").write_text("a,kind,label\n" + rows)
    assert dn.load_data(tmp_path / "t.csv").transform.categories["kind"] == expected


def test_a_single_column_is_not_split_at_its_spaces(tmp_path):
    frame = pd.DataFrame({"home town": ["New York", "San Jose"] * 100, "label": INDEX % 2})
    transform = dn.load_data(frame).transform
    frame[["home town"]].to_csv(tmp_path / "t.csv", index=False)
    assert transform(tmp_path / "t.csv").equal(transform(frame))


@pytest.mark.parametrize("index_name", ["date", None])
def test_a_date_index_equals_the_column_in_a_csv(tmp_path, index_name):
    frame = WEEKENDS.set_index("date").rename_axis(index_name)
    frame.to_csv(tmp_path / "t.csv")
    frame.to_parquet(tmp_path / "t.parquet")
    expected = dn.load_data(tmp_path / "t.csv")
    assert score_least_squares(expected) > 0.99
    for source in (frame, tmp_path / "t.parquet"):
        assert dn.load_data(source).compute_fingerprint() == expected.compute_fingerprint()
        assert expected.transform(source).equal(expected.transform(tmp_path / "t.csv"))


@pytest.mark.parametrize(
    "numbers",
    [45292 + INDEX, DATES.strftime("%Y%m%d").astype(int), 1_704_067_200 + 86_400 * INDEX],
    ids=["spreadsheet", "yyyymmdd", "unix"],
)
def test_dates_stored_as_numbers_are_dates(numbers):
    frame, expected = WEEKENDS.assign(date=numbers), dn.load_data(WEEKENDS)
    data = dn.load_data(frame)
    assert data.train.x.equal(expected.train.x)
    assert expected.transform(frame).equal(data.transform(WEEKENDS))
    with pytest.raises(dn.InputError, match="is not a date: '7'"):
        expected.transform(frame.assign(date=7))
