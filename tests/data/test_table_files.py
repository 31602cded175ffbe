"""No row, column or sheet of a file is lost without a word."""

import csv
import gzip
import json
import re
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lightning_reg as reg
from lightning_reg.data.tables import delimited
from tests.data.batches import texts_of

cells = st.text(st.sampled_from('ab ,;\t"\né'), max_size=6).map(lambda text: f"x{text}y")


@settings(max_examples=60)
@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=80), st.sampled_from(",;|"), st.integers(1, 200))
def test_whatever_a_csv_writer_wrote_is_read_back_in_stretches_of_any_size(rows, delimiter, stretch):
    with Path("t.csv").open("w", newline="", encoding="utf-8") as file:
        numbered = [(f"{number}{first}", f"{second}{number}") for number, (first, second) in enumerate(rows)]
        csv.writer(file, delimiter=delimiter).writerows([("text", "label"), *numbered])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "_STRETCH", stretch)
        assert list(zip(*texts_of("t.csv", ["label"]).values(), strict=True)) == numbered


@pytest.mark.parametrize("stretch", [50, 10**6])
def test_a_message_counts_the_lines_inside_cells_and_blank_ones(stretch, monkeypatch):
    monkeypatch.setattr(delimited, "_STRETCH", stretch)
    rows = [f"{n},k,{'ab'[n % 2]}" for n in range(200)]
    rows[60], rows[70], rows[150] = '60,"two\nlines",a', "", "oops,k,a"
    Path("t.csv").write_text("\n".join(["Title", "x,note,y", *rows]))
    with pytest.raises(reg.InputError, match="line 154, column 'x': 'oops'"):
        reg.TabularDataModule("t.csv", "y").setup()


def stray_quotes(delimiter, last):
    rows = [(f"text number {n}", "pq"[n % 2]) for n in range(100)]
    rows[10], rows[last] = ('"A quotation that opens', "p"), ('the screen is 15"', "q")
    Path("t.txt").write_text("\n".join(map(delimiter.join, [("text", "label"), *rows])))
    return [text for text, _ in rows]


@pytest.mark.parametrize("last", [11, 40, 90])
def test_stray_quotes_are_text_in_a_tsv_file_and_refused_in_a_csv_file(last):
    expected = stray_quotes("\t", last)
    assert texts_of("t.txt", ["label"])["text"] == expected
    stray_quotes(",", last)
    with pytest.raises(reg.InputError, match=f"line 12: a quote is out of place .it joins {last - 9} rows"):
        texts_of("t.txt", ["label"])


@pytest.mark.parametrize("text", ["Well, then\nso be it", "Dear all,\n" * 6 + "goodbye"])
def test_prose_with_a_comma_on_each_line_is_one_cell(text):
    Path("t.csv").write_text(f'text,label\nfine,\n"{text}",b\n')
    assert texts_of("t.csv", ["label"])["text"] == ["fine", text]


@pytest.mark.parametrize(("first", "target"), [("0.5,1.5,1", "1"), ("0,1,2", "2"), ("0.5,1.5,a", "a")])
def test_a_first_row_of_data_is_not_taken_for_a_header(first, target):
    labels = "ab" if target == "a" else "01"
    Path("t.csv").write_text("\n".join([first, *(f"{n}.25,{n}.75,{labels[n % 2]}" for n in range(40))]))
    with pytest.raises(reg.InputError, match=r"no header, or one of numbers.*data\.columns"):
        reg.TabularDataModule("t.csv", target).setup()


def test_columns_may_be_named_by_numbers_beside_a_named_target():
    Path("t.csv").write_text("\n".join(["400,410,kind", *(f"{n},{n}.5,{'ab'[n % 2]}" for n in range(40))]))
    assert reg.TabularDataModule("t.csv", "kind").encoder.numbers == ["400", "410"]


def test_a_model_of_a_file_without_a_header_goes_by_the_header_of_a_new_file():
    Path("t.csv").write_text("\n".join(f"{n},{100 - n},{'ab'[n % 2]}" for n in range(40)))
    encoder = reg.TabularDataModule("t.csv", "y", columns=["a", "b", "y"]).encoder
    Path("new.csv").write_text("b,a\n100,0\n")
    assert next(encoder.batches("new.csv", 1))[1].tolist() == next(encoder.batches("t.csv", 1))[1].tolist()


def workbook():
    book = openpyxl.Workbook()
    book.active.title = "about"
    book.active.append(["Measured in spring"])
    for name in ("2007", "2008", "old"):
        sheet = book.create_sheet(name)
        for row in (["x", "site", "y"], *([n, None if n % 5 else f"{name} {n}", "ab"[n % 2]] for n in range(20))):
            sheet.append(row)
        for top in range(2, 22, 5):
            sheet.merge_cells(f"B{top}:B{top + 4}")
    book["old"].sheet_state = "hidden"
    book.save("t.xlsx")


def test_sheets_are_joined_or_named_as_left_out_and_merged_cells_hold_for_each_row():
    workbook()
    data = reg.TabularDataModule("t.xlsx", "y")
    assert len(data.index.targets) == 40
    assert re.search("'2007', '2008' .* one table.*'about', 'old' are left out", " ".join(data.notes))
    assert texts_of("t.xlsx", ["y"], sheet="OLD")["site"] == [f"old {n - n % 5}" for n in range(20)]
    with pytest.raises(reg.InputError, match="no sheet '2080'"):
        texts_of("t.xlsx", ["y"], sheet="2080")


def test_a_message_names_the_sheet_and_its_row():
    workbook()
    book = openpyxl.load_workbook("t.xlsx")
    book["2008"]["A7"] = "five"
    book.save("t.xlsx")
    with pytest.raises(reg.InputError, match="sheet '2008', line 7, column 'x': 'five'"):
        reg.TabularDataModule("t.xlsx", "y").setup()


def test_a_key_that_first_comes_late_is_a_column():
    records = [{"y": "ab"[n % 2]} | ({"late": n} if n > 1500 else {}) for n in range(2000)]
    Path("t.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert reg.TabularDataModule("t.jsonl", "y").encoder.numbers == ["late"]


def test_all_that_is_left_out_is_named():
    rows = [f"{n},{n % 7},,{n % 3},{'ab'[n % 2] if n else ''}" for n in range(40)]
    Path("t.csv").write_text("\n".join(["My stock", "user_id,x,blank,,y", *rows]))
    Path("test.csv").write_text("x,extra,y\n99,1,a\n98,1,b\n")
    data = reg.TabularDataModule("t.csv", "y", test_path="test.csv")
    with pytest.warns(UserWarning, match="left out") as caught:
        data.setup()
    assert [str(warning.message) for warning in caught] == data.notes
    named = ["'My stock'", "1 row(s) without a target", "'user_id'", "'Unnamed: 3'", "'blank'", "'extra'"]
    assert all(name in note for name, note in zip(named, data.notes, strict=True))
    assert data.encoder.columns == ["x"]


def test_a_text_model_names_the_columns_that_it_does_not_read():
    Path("t.csv").write_text("\n".join(["title,text,label", *(f"t,text {n},{'ab'[n % 2]}" for n in range(40))]))
    data = reg.TextDataModule("t.csv")
    data.setup()
    assert data.notes == ["Of 't.csv' the column(s) 'title' are left out, as a text model reads only 'text'."]


def test_a_frame_without_rows_is_refused():
    with pytest.raises(reg.InputError, match="has no rows"):
        texts_of(pd.DataFrame({"y": ["a"], "x": [1.5]}).iloc[:0], ["y"])


def two_in_a_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        for name in ("train.csv", "test.csv"):
            archive.writestr(name, "x,y\n1,a\n")


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("t.zip", two_in_a_zip, "holds 2 files"),
        ("t.csv.gz", lambda path: path.write_bytes(gzip.compress(b"x,y\n" + b"1,a\n" * 999)[:-12]), "is damaged"),
        ("t.csv.xz", lambda path: path.write_text("x,y\n1,a\n"), "is damaged"),
        ("t.xls", lambda path: path.write_text("x,y\n1,a\n"), "not a workbook"),
        ("t.parquet", lambda path: path.write_text("x,y\n1,a\n"), "not a Parquet file"),
        ("t.json", lambda path: path.write_text('{"x": {"0": 1}, "y": {"0": "a"}}'), "array of objects"),
        ("t.json", lambda path: path.write_text('[\n{"y": 1},\n]'), "line 2: not JSON"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(name, make, message):
    make(Path(name))
    with pytest.raises(reg.InputError, match=message):
        texts_of(name, ["y"])
