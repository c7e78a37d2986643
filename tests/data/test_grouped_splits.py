"""The options `groups` and `order_by`, and the check for recurring identifiers."""

import numpy as np
import pandas as pd
import pytest

import deap_nets as dn

PATIENTS = np.random.default_rng(0).permutation(np.arange(600) % 100)
LABELS = np.random.default_rng(1).integers(2, size=100)[PATIENTS]
VISITS = pd.DataFrame(
    {
        "patient_id": [f"P{patient}" for patient in PATIENTS],
        "height": 150 + PATIENTS / 2,
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(600) * 7 % 50, unit="D"),
        "label": LABELS,
    }
)


def get_split_values(data, feature_index):
    return [set(split.x[:, feature_index].tolist()) for split in data.splits.values()]


@pytest.mark.parametrize("identifiers", [VISITS.patient_id, PATIENTS], ids=["text", "numbers"])
def test_an_identifier_that_determines_the_target_is_refused(identifiers):
    frame = VISITS.assign(patient_id=identifiers)
    with pytest.raises(dn.InputError, match=r"100 values of patient_id.*--groups.*--keep"):
        dn.load_data(frame)
    assert dn.load_data(frame, keep="patient_id").classes == [0, 1]


@pytest.mark.parametrize(("name", "error_rate"), [("town", 0), ("store_id", 0.1)])
def test_a_predictor_with_many_levels_is_used_with_a_note(name, error_rate):
    is_flipped = np.random.default_rng(2).random(600) < error_rate
    data = dn.load_data(pd.DataFrame({name: VISITS.patient_id, "label": LABELS ^ is_flipped}))
    assert len(data.transform.categories[name]) > 95
    assert f"groups={name!r}" in data.notes[-1]


@pytest.mark.parametrize("options", [{}, {"order_by": "day"}])
def test_a_group_is_in_one_split(options):
    data = dn.load_data(VISITS, groups="patient_id", **options)
    assert "patient_id" not in data.transform.categories
    heights = get_split_values(data, 0)
    assert sum(map(len, heights)) == len(set.union(*heights)) == 100
    assert list(map(len, heights)) == pytest.approx([60, 20, 20], abs=5)


def test_order_by_holds_out_the_latest_rows():
    data = dn.load_data(VISITS.drop(columns="patient_id"), order_by="day")
    train, validation, test = get_split_values(data, 1)
    assert max(train) < min(validation) <= max(validation) < min(test)
    assert [len(split.x) for split in data.splits.values()] == [360, 120, 120]


def test_arrays_take_a_value_for_each_row():
    source = (PATIENTS[:, None], LABELS)
    groups = get_split_values(dn.load_data(source, groups=VISITS.patient_id), 0)
    assert list(map(len, groups)) == [60, 20, 20]
    ordered = get_split_values(dn.load_data(source, order_by=PATIENTS / 3, test=0), 0)
    assert ordered == [set(range(80)), set(range(80, 100))]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (VISITS, {"groups": "patient"}, "Did you mean 'patient_id'"),
        (VISITS, {"groups": "label"}, "2 groups are too few"),
        (VISITS, {"order_by": "label"}, "2 distinct values of order_by are too few"),
        (VISITS, {"order_by": "patient_id"}, "numbers or dates"),
        (VISITS.assign(day=VISITS.day.shift()), {"order_by": "day"}, "row 0, .* is empty"),
        (VISITS, {"groups": [1, 2]}, "each of 600 rows"),
        (VISITS, {"groups": VISITS.patient_id.shift()}, "missing value"),
        ((PATIENTS[:, None], LABELS), {"groups": "patient_id"}, "no table"),
    ],
)
def test_an_invalid_split_option_is_refused(source, options, message):
    with pytest.raises(dn.InputError, match=message):
        dn.load_data(source, **options)


def test_the_command_line_trains_resumes_and_predicts_with_both_options(cli):
    VISITS.to_csv("visits.csv", index=False)
    VISITS[["height", "day"]].to_csv("new.csv", index=False)
    split = ("--groups", "patient_id", "--order-by", "day")
    quick = ("--no-figures", "--generations")
    assert cli("train", "--data", "visits.csv", *split, "--out", "run", *quick, 2)[0] == 0
    assert cli("resume", "run", *quick, 3)[0] == 0
    assert len(cli("predict", "run", "new.csv")[1].splitlines()) == 601
