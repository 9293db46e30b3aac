import contextlib
import csv
import io
import re
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from conceptlens.core.errors import ConceptLensError
from conceptlens.readers import grids, workbooks
from conceptlens.readers.tables import align_columns, read_table

CLEAN = pd.DataFrame(
    {"age": [39, 50, 38], "city": ["Zürich", "Oslo", np.nan], "pay": [1234.5, np.nan, 0.25]}
)
PLAIN = "age,city,pay\n39,Zürich,1234.5\n50,Oslo,\n38,,0.25\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    file = tmp_path_factory.mktemp("tables") / "table.csv"

    def write_and_read(content, **options):
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(file, **options)

    return write_and_read


FORMS = {
    "BOM": PLAIN.encode("utf-8-sig"),
    "tabs": PLAIN.replace(",", "\t"),
    "old Mac line ends": PLAIN.replace("\n", "\r"),
    "decomposed accents": PLAIN.replace("ü", "u\u0308"),
    "every cell quoted": CLEAN.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "cp1252": PLAIN.encode("cp1252"),
    "UTF-16 with tabs": PLAIN.replace(",", "\t").encode("utf-16"),
    "decimal commas": PLAIN.replace(",", ";").replace(".", ","),
    "thousands": "age;city;pay\n39;Zürich;1.234,5\n50;Oslo;\n38;;0,25\n",
    "quoted thousands": PLAIN.replace("1234.5", '"1,234.5"'),
    "spaces": PLAIN.replace(",", " , "),
    "titles": "Staff\nExported on Monday\n\n" + PLAIN,
    "title with a comma": "Staff, by age\n\n" + PLAIN,
    "padded title": "Staff,,\n,,\n" + PLAIN,
    "empty rows": PLAIN.replace("\n", "\n\n,,\n"),
    "marks for missing": "age,city,pay\n39,Zürich,1234.5\n50,Oslo,NA\n38,?,0.25\n",
    "separator hint": "sep=|\n" + PLAIN.replace(",", "|"),
    "separator ends each line": PLAIN.replace("\n", ",\n"),
    "separator ends each row": PLAIN.replace("\n", ",\n").replace("pay,", "pay"),
    "rule under the header": PLAIN.replace("pay\n", "pay\n-,,---\n"),
    "row numbers": CLEAN.to_csv(),
    "joined files": PLAIN.replace("38,", "age,city,pay\n38,"),
}


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_forms_equal_the_clean_file(read, form):
    assert_frame_equal(read(FORMS[form]), CLEAN)


@given(
    st.lists(
        st.tuples(
            st.integers(-(2**63), 2**63 - 1),
            st.text("ab ,;|\t\"'\n=", max_size=8).map(lambda text: f"é{text}x"),
            st.floats(allow_nan=False),
        ),
        max_size=8,
    ),
    st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", "."), ("\t", ","), ("|", ".")]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["", "A title\n\n"]),
)
def test_what_pandas_writes_is_read_back(read, rows, marks, encoding, end, title):
    frame = pd.DataFrame([*rows, (1, "plain", 0.5)], columns=["count", "note", "size"])
    text = title + frame.to_csv(index=False, sep=marks[0], decimal=marks[1], lineterminator=end)
    assert_frame_equal(read(text.encode(encoding)), frame, check_exact=True)


@given(st.text('ab10,;.\t" \n?#', max_size=40) | st.binary(max_size=40), st.booleans())
def test_any_file_gives_rows_or_a_clear_error(read, content, known):
    with contextlib.suppress(ConceptLensError):
        assert len(read(content, columns=["a", "b"] if known else None)) > 0


@pytest.fixture(scope="module")
def packed():
    """The clean table in each binary format."""
    book = io.BytesIO()
    CLEAN.to_excel(book, index=False)
    return {"xlsx": book.getvalue(), "parquet": CLEAN.to_parquet()}


@given(st.sampled_from(["xlsx", "parquet"]), st.floats(0, 1), st.binary(max_size=4), st.booleans())
def test_a_damaged_binary_file_gives_rows_or_a_clear_error(read, packed, kind, share, junk, cut):
    at = 4 + int(share * (len(packed[kind]) - 4))
    with contextlib.suppress(ConceptLensError):
        assert len(read(packed[kind][:at] + junk + packed[kind][at + len(junk) :] * (not cut))) > 0


def long_table(*ending, separator=",", row="1,0.5"):
    """More rows than the reader looks at to decide the layout and the types."""
    return "\n".join([f"a{separator}b", *[row] * 500, *ending])


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("2", "Line 502.*1 cell"),
        ("2,3,4", "Line 502.*3 cells"),
        ('2,"3"4', "Line 502.*quotation"),
        ('\n\n2,"0,25"', "Line 504.*one decimal mark"),
        ("Total,250", "Line 502.*total"),
    ],
)
def test_a_fault_far_down_is_named(read, ending, message):
    with pytest.raises(ConceptLensError, match=message):
        read(long_table(ending))


@pytest.mark.parametrize(
    ("table", "last"),
    [
        (long_table("", " , ", "a,b", "2,3,", "? ,−4"), [np.nan, -4]),
        (long_table('2,"1,234.5"'), [2, 1234.5]),
        (long_table("9223372036854775809,1"), ["9223372036854775809", 1]),
        (long_table("0,5\t2.500", separator="\t", row="1\t1.234"), [0.5, 2500]),
        (long_table("0.5;2.500", separator=";", row="1;1.234"), [0.5, 2.5]),
    ],
    ids=["gaps", "thousands", "identifier", "late decimal comma", "late decimal point"],
)
def test_rows_far_down_count_as_much_as_the_first(read, table, last):
    np.testing.assert_equal(read(table).iloc[-1].tolist(), last)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a;b\n1.234;x\n2.500;y\n", "Line 2.*'1.234'.*thousands"),
        ('a,b\n"1,234",x\n"2,500",y\n', "Line 2.*'1,234'.*thousands"),
        ("a;b\n1.5;x\n2,5;y\n", "Line 3.*one decimal mark"),
        ("a,b\n1,x\n2,y,z\n3,w\n", "Line 3.*3 cells"),
        ("a,b,c\n1,x,2\n2,y,3\n3,w", "Line 4.*2 cells"),
        ('a,b\n1,"x\n2,y\n', "Line 2.*quotation"),
        ("a,b\n1,x\n2,x\n3,x\n4,x\n5O,x\n", "Line 6.*'5O'"),
        ("a,a\n1,2\n", "'a' more than once"),
        ("a,b\n", "no rows"),
        ("a,b\nx,1\ny,2\nTotal,3\n", "Line 4.*total"),
        ("x,,\ny,1,2\nz,3,5\n", "Line 1.*title or a row"),
        ("size\n1,5\n2,25\n", "decimal comma"),
        ("0,1,2\n5,3,1\n", "header of numbers"),
        ('[{"a": 1}]', "JSON"),
        (b"PK\x03\x04broken", "not an xlsx"),
        (b"PAR1broken", "damaged Parquet"),
    ],
)
def test_ambiguous_files_are_refused(read, content, message):
    with pytest.raises(ConceptLensError, match=message):
        read(content)


def test_other_columns_settle_a_doubtful_number(read):
    assert read("a;b\n1.234;0,5\n")["a"].tolist() == [1234]
    assert read("a;b\n1.234;0.5\n")["a"].tolist() == [1.234]


def test_categories_that_resemble_other_things_stay(read):
    frame = read("kids,pool,paid\n0,None,TRUE\n3+,Large,FALSE\n1,None,TRUE\n")
    assert frame.to_dict("list") == {
        "kids": ["0", "3+", "1"],
        "pool": ["None", "Large", "None"],
        "paid": [True, False, True],
    }


def test_quotes_in_an_unquoted_tsv_do_not_join_rows(read):
    frame = read('sentence\tlabel\n"so it starts\t1\nand ends"\t0\n')
    assert frame["sentence"].tolist() == ['"so it starts', 'and ends"']


def test_files_without_a_header(read):
    body = PLAIN.partition("\n")[2]
    assert_frame_equal(read(body, columns=CLEAN.columns), CLEAN)
    assert_frame_equal(align_columns(read(body), CLEAN.columns), CLEAN)
    assert read("1,?,\n5,?,\n").shape == (2, 2)
    assert read(" 1  2.5\n30  4.0\n").to_numpy().tolist() == [[1, 2.5], [30, 4]]
    with pytest.raises(ConceptLensError, match=r"no header.*3 columns.*takes 5"):
        read(body, columns=list("vwxyz"))


def test_a_label_that_comes_first_does_not_shift_the_columns(read):
    with pytest.raises(ConceptLensError, match="no header"):
        read("".join(f"{row % 2},{row}.5,{row}.25\n" for row in range(12)), columns=["a", "b"])


def test_numbers_as_a_header(read):
    assert read("0,1\n0.5,1.5\n").to_dict("list") == {"0": [0.5], "1": [1.5]}


def test_workbooks_and_parquet(tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame({"Notes": ["none"]}).to_excel(book, sheet_name="Cover", index=False)
        CLEAN.to_excel(book, sheet_name="Staff", index=False, startrow=2, startcol=1)
        book.sheets["Staff"]["A1"] = "A title"
        CLEAN.add_prefix("old ").to_excel(book, sheet_name="Old", index=False)
    assert_frame_equal(read_table(tmp_path / "a.xlsx", columns=CLEAN.columns), CLEAN)
    with pytest.raises(ConceptLensError, match="several sheets: 'Staff', 'Old'"):
        read_table(tmp_path / "a.xlsx")
    CLEAN.set_index("age").to_parquet(tmp_path / "a.parquet")
    frame = read_table(tmp_path / "a.parquet")
    assert_frame_equal(frame.fillna({"city": "-"}), CLEAN.fillna({"city": "-"}))


def test_an_uncomputed_formula_is_not_a_missing_value(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["a", "b"])
    book.active.append([1, "=A2*2"])
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(ConceptLensError, match="Cell B2"):
        read_table(tmp_path / "a.xlsx")


def workbook(*rows):
    book, stream = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(list(row))
    book.save(stream)
    return stream.getvalue()


def test_a_computed_formula_gives_its_result(read):
    source, computed = zipfile.ZipFile(io.BytesIO(workbook("ab", [1, "=A2*2"]))), io.BytesIO()
    with zipfile.ZipFile(computed, "w") as archive:
        for name in source.namelist():
            archive.writestr(name, re.sub(rb"<v ?/>|<v></v>", b"<v>2</v>", source.read(name)))
    assert read(computed.getvalue()).to_dict("list") == {"a": [1], "b": [2]}


def test_text_in_a_workbook_is_read_as_in_a_text_file(read):
    frame = read(workbook("abc", ["77.516", "0,5", "cafe\u0301"]))
    assert frame.iloc[0].tolist() == [77_516, 0.5, "caf\u00e9"]
    assert read(workbook("ab", [77.516, "0,5"])).iloc[0].tolist() == [77.516, 0.5]
    with pytest.raises(ConceptLensError, match=r"Row 4.*'1,234'"):
        read(workbook("ab", ["two\nlines", 1], [], ["x", "1,234"]))


@pytest.mark.parametrize("kind", ["csv", "xlsx", "parquet"])
def test_too_many_cells(read, packed, monkeypatch, kind):
    monkeypatch.setattr(grids, "MAX_CELLS", 5)
    with pytest.raises(ConceptLensError, match="more than 5 cells"):
        read(packed.get(kind, PLAIN))


def test_a_workbook_is_measured_before_it_is_unpacked(read, packed, monkeypatch):
    monkeypatch.setattr(workbooks, "MAX_TEXT_BYTES", len(packed["xlsx"]))
    with pytest.raises(ConceptLensError, match="unpacks to more than"):
        read(packed["xlsx"])


@pytest.mark.parametrize(
    ("name", "rows", "rich"), [("data", 32_561, 7_841), ("test", 16_281, 3_846)]
)
def test_adult_as_published(data, name, rows, rich):
    file, names = data / "adult" / f"adult.{name}", list("abcdefghijklmn")
    frame = read_table(file, columns=names)
    assert (len(frame), (frame["label"] == ">50K").sum()) == (rows, rich)
    peer = pd.read_csv(file, names=[*names, "y"], comment="|", skipinitialspace=True, na_values="?")
    assert_frame_equal(frame[names], peer[names])


def test_sst2_as_published(data):
    frame, peer = read_table(data / "sst2/dev.tsv"), pd.read_csv(data / "sst2/dev.tsv", sep="\t")
    assert_frame_equal(frame, peer.assign(sentence=peer["sentence"].str.strip()))


def test_columns_are_aligned_by_name():
    frame = pd.DataFrame({"id": [0], " Hours per week": [40], "AGE": [39], "x": [1], "X": [2]})
    aligned = align_columns(frame, ["age", "hours_per_week", "X", "x"])
    assert list(aligned.iloc[0].items()) == [
        ("age", 39),
        ("hours_per_week", 40),
        ("X", 2),
        ("x", 1),
    ]
    with pytest.raises(ConceptLensError, match=r"no column 'ages'.*Did you mean 'AGE'"):
        align_columns(frame, ["ages"])
    with pytest.raises(ConceptLensError, match="Several columns"):
        align_columns(frame, ["x "])


def test_reading_a_table_does_not_load_torch():
    code = "import sys, conceptlens.readers.tables; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_json_lines_keep_their_types_and_name_a_bad_line(tmp_path):
    file = tmp_path / "rows.jsonl"
    file.write_bytes(b'{"id": "007", "n": 1}\r\n\r\n{"n": 2, "id": "008"}\r\n')
    assert read_table(file).to_dict("list") == {"id": ["007", "008"], "n": [1, 2]}
    file.write_text('{"n": 1}\n[2]\n')
    with pytest.raises(ConceptLensError, match="Line 2 of"):
        read_table(file)
