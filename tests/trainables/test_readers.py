import csv
import json
import unicodedata

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from trainables.data.pictures import Picture, find_damaged, read_image
from trainables.data.readers import read_documents
from trainables.data.synth_documents import write_documents
from trainables.data.text import read_text
from trainables.errors import InputError

CSV = "file_name,family_name,given_name,document_number\nimg/é.png,Müller,None,00123\nimg/b.png,NA,José,1e5\n"
RECORDS = [
    ("img/é.png", {"family_name": "Müller", "given_name": "None", "document_number": "00123"}),
    ("img/b.png", {"family_name": "NA", "given_name": "José", "document_number": "1e5"}),
]
ROWS = [{"file_name": name, **fields} for name, fields in RECORDS]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "img").mkdir()
    for name, _ in RECORDS:
        Image.new("RGB", (40, 30), "red").save(tmp_path / name)
    return tmp_path


def records(path):
    reading = read_documents(path, name_files=True)
    reading.require_valid()
    return [(document.id, document.fields) for document in reading.documents]


@pytest.mark.parametrize(
    "content",
    [
        CSV.encode(),
        CSV.encode("utf-8-sig"),
        f"```csv\n{CSV}```\n".replace("NA", "\x1b[32mNA\x1b[0m\0").encode(),
        CSV.replace(",", "\t").encode("utf-16"),
        CSV.replace(",", ";").replace("\n", "\r\n").encode("cp1252"),
        ("sep=;\n" + CSV.replace(",", ";")).encode(),
        ("Cards, exported today\n\n" + CSV.replace("\nimg/b", "\n,,,\n\nimg/b")).encode(),
        unicodedata.normalize("NFD", CSV).replace("/", "\\").encode(),
        (" File Name , Surname,FIRST NAME,Document No.\n" + CSV.partition("\n")[2]).encode(),
    ],
)
def test_a_csv_reads_the_same_however_it_was_saved(folder, content):
    (folder / "metadata.csv").write_bytes(content)
    assert records(folder) == RECORDS


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    name=st.text("Annle -", max_size=12),
    accent=st.sampled_from("éüßÅçñøŠ€’"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
)
def test_a_short_file_with_one_accent_is_read_in_every_form_of_unicode(tmp_path, name, accent, encoding):
    text = f"name: {name}{accent}\n"
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    notices = []
    assert read_text(tmp_path / "a.txt", notices) == text
    assert notices == []


NAMES = {
    "cp1251 koi8-r": "Иван Ян Эд Ольга Щукин он д",
    "cp1250 iso8859-2": "Michał Bąk Łoś Józef Król Wiśniewski Dvořák",
    "shift_jis euc-jp iso2022_jp": "山田 林 李 中 さくら ケン",
    "cp1252": "Müller José Hélène Muñoz Søren",
}


@pytest.mark.parametrize(("encoding", "names"), [(e, n) for some, n in NAMES.items() for e in some.split()])
def test_a_tiny_table_in_a_code_page_is_read_right_or_refused(tmp_path, encoding, names):
    refused = set()
    for name in names.split():
        text = f"id,name,pin\nc1,{name},4812\n"
        (tmp_path / "a.csv").write_bytes(text.encode(encoding))
        assert read_text(tmp_path / "a.csv", [], encoding=encoding) == text
        try:
            assert read_text(tmp_path / "a.csv", []) == text
        except InputError as error:
            assert "--encoding" in str(error) and name not in str(error)
            refused.add(name)
    assert refused == set(names.split()) - {"Józef", "Król", "Müller", "José"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_name_of_one_files_encoding_does_not_garble_a_unicode_file(tmp_path, encoding):
    (tmp_path / "a.csv").write_text("id,name\nc1,Ольга", encoding=encoding)
    assert read_text(tmp_path / "a.csv", [], encoding="cp1251") == "id,name\nc1,Ольга"


def test_plain_text_is_not_taken_for_utf_7(tmp_path):
    (tmp_path / "a.csv").write_text("id,code\nc1,+AGEAYgBj-")
    assert read_text(tmp_path / "a.csv", []).endswith("+AGEAYgBj-")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"file_name\n\x81\n", "line 2: .* not valid utf-8"),
        (CSV.encode("utf-16")[:-1], "line 3: .* not valid utf-16"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, content, message):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(InputError, match=f"a.csv, {message}"):
        read_text(tmp_path / "a.csv", [])


def test_a_file_of_mixed_encodings_is_refused(tmp_path):
    (tmp_path / "a.csv").write_bytes(CSV.encode() + "José\n".encode("cp1252"))
    with pytest.raises(InputError, match="--encoding"):
        read_text(tmp_path / "a.csv", [])


def test_json_lines_and_parquet_read_as_the_csv_does(folder):
    (folder / "a.jsonl").write_text("\n\n".join(map(json.dumps, ROWS)).replace('"1e5"', "1e5"))
    pd.DataFrame(ROWS).to_parquet(folder / "metadata.parquet")
    assert records(folder / "a.jsonl") == records(folder) == RECORDS


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(value=st.text("ab,;|\"'é=\n", min_size=1).filter(str.split), delimiter=st.sampled_from(",;\t|"))
def test_any_value_survives_any_delimiter(folder, value, delimiter):
    with (folder / "metadata.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([["note", "file_name"], [value, "img/b.png"]])
    assert records(folder) == [("img/b.png", {"note": " ".join(value.split())})]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV.replace("b.png", "gone.png"), "line 3: the image .*gone.png is missing"),
        (CSV.replace("img/b.png", "metadata.csv"), "line 3: .* is not an image"),
        (CSV.replace("img/b.png", "../b.png"), "line 3: the image path leads outside"),
        (CSV.replace("img/b.png", ""), "line 3: no file_name"),
        (CSV.replace("NA", "N,A"), "line 3: more cells than columns"),
        (CSV.replace("Müller", '"Müller'), "line 2: a quote is not closed"),
        (CSV.replace("b.png", "é.png"), "line 3: the image has other labels at .*line 2"),
        (CSV.replace("given_name", "Surname"), "'family_name' and 'Surname' both mean"),
        (CSV.replace("file_name", "x"), "no header row with a file_name column"),
        (CSV.partition("\n")[0], "holds no records"),
        ("file_name,face_box\nimg/b.png,1 2 3", "line 2: the face box must be four numbers"),
        ("file_name,face_box\nimg/b.png,50 0 60 9", "line 2: the face box lies outside"),
    ],
)
def test_a_problem_is_named_with_its_line_and_without_personal_values(folder, text, message):
    (folder / "metadata.csv").write_text(text)
    with pytest.raises(InputError, match=message) as raised:
        records(folder)
    assert "Müller" not in str(raised.value)


def write_idnet(design):
    (design / "positive").mkdir(parents=True)
    (design / "meta/detailed_with_fraud_info").mkdir(parents=True)
    image = Image.new("RGB", (40, 30), "white")
    image.paste("blue", (5, 6, 15, 26))
    image.save(design / "positive/a.1.jpg", format="PNG")
    values = {"name": "Eva", "surname": "Kováč", "number": "007", "id_number": "1/2", "signature": ""}
    record = {key: {"value": value, "bbox": [0, 0, 1, 1]} for key, value in values.items()}
    record |= {"photo": {"value": "", "bbox": [0, 0, 20, 30]}, "face": {"value": "", "bbox": [5, 6, 15, 26]}}
    labels = {"a.1.jpg": {"fraud": "False", **record}, "forged.jpg": {"fraud": "True", **record}}
    (design / "meta/detailed_with_fraud_info/X_original_annotation.json").write_text(json.dumps(labels))


def test_idnet_gives_standard_fields_and_the_face_and_leaves_out_frauds(tmp_path):
    write_idnet(tmp_path)
    reading = read_documents(tmp_path)
    (card,) = reading.documents
    assert card.fields == {
        "given_name": "Eva",
        "family_name": "Kováč",
        "document_number": "007",
        "id_number": "1/2",
    }
    assert Picture("x", card.image, card.face).load().getcolors() == [(200, (0, 0, 255))]
    assert "1 records are marked as fraud" in reading.notices[0]


def test_idnet_designs_keep_their_records_apart_also_when_doubled(tmp_path):
    write_idnet(tmp_path / "AZ")
    write_idnet(tmp_path / "WV/WV")
    assert [name for name, _ in records(tmp_path)] == ["AZ/a.1.jpg", "WV/WV/a.1.jpg"]


def test_images_read_as_a_viewer_shows_them(tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.new("CMYK", (8, 4)).save(tmp_path / "turned.jpg", exif=turned)
    Image.new("RGBA", (4, 8)).save(tmp_path / "clear.png")
    Image.new("I;16", (4, 8), 100 * 257).save(tmp_path / "deep.png")
    for name, grey in (("turned.jpg", 255), ("clear.png", 255), ("deep.png", 100)):
        image = read_image(tmp_path / name)
        assert (image.size, image.getcolors()) == ((4, 8), [(32, (grey,) * 3)])


def test_an_image_that_was_cut_short_is_found(cards, tmp_path):
    intact = cards / "images/card_00000.png"
    (tmp_path / "cut.png").write_bytes(intact.read_bytes()[:300])
    assert list(find_damaged([intact, tmp_path / "cut.png"])) == [tmp_path / "cut.png"]


def test_generated_cards_follow_the_seed_and_overwrite_nothing(cards, tmp_path):
    write_documents(tmp_path, 40, seed=1)
    for name in ("metadata.csv", "images/card_00039.png"):
        assert (tmp_path / name).read_bytes() == (cards / name).read_bytes()
    with pytest.raises(InputError, match="not an empty folder"):
        write_documents(tmp_path, 1, seed=2)
