"""Images of more than eight bits, bands or pages, and formats that are not read at all."""

import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from torchvision.transforms import ToTensor

import conceptlens as cl
from conceptlens.readers.images import list_images, picture_to_input, read_image
from conceptlens.readers.models import as_bundle
from conceptlens.readers.tables import read_table

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

BANDS = np.random.default_rng(0).integers(65_536, size=(4, 6, 5), dtype=np.uint16)
GREY, COLOUR = BANDS[..., 0], BANDS[..., :3]


def given(file, channels=3):
    """``(h, w, channels)``: what a model without preprocessing gets."""
    bundle = cl.ModelBundle(model=torch.nn.Conv2d(channels, 1, 1), name="m", normalisation=(0, 1))
    bundle = as_bundle(bundle)
    return picture_to_input(bundle, read_image(file)).permute(1, 2, 0).numpy()


def write_png(file, values):
    """Pillow writes no 16-bit colours."""
    height, width, bands = values.shape
    header = struct.pack(">2I5B", width, height, 16, {2: 4, 3: 2, 4: 6}[bands], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    file.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def write_tiff(file, values, **options):
    in_planes = options.get("planarconfig") == "separate"
    values = np.moveaxis(values, -1, 0) if in_planes else values
    tifffile.imwrite(file, values, **{"photometric": "rgb"} | options)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm", "floats.tif"])
def test_deep_greys_reach_the_model_whole(tmp_path, name):
    Image.fromarray(GREY / np.float32(65_535) if "floats" in name else GREY).save(tmp_path / name)
    assert given(tmp_path / name, 1)[..., 0] == pytest.approx(GREY / 65_535, abs=1e-7)
    assert given(tmp_path / name) == pytest.approx(np.dstack([GREY] * 3) / 65_535, abs=1e-7)


@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("planes", ["contig", "separate"])
def test_deep_colours_of_a_tiff_reach_the_model_whole(tmp_path, planes, compression, byteorder):
    turned = [(274, "H", 1, 3)]
    options = {"planarconfig": planes, "compression": compression}
    write_tiff(tmp_path / "a.tif", COLOUR, byteorder=byteorder, extratags=turned, **options)
    assert given(tmp_path / "a.tif") == pytest.approx(COLOUR[::-1, ::-1] / 65_535, abs=1e-7)
    assert np.array_equal(read_image(tmp_path / "a.tif"), COLOUR[::-1, ::-1] >> 8)


def test_deep_colours_of_a_png_reach_the_model_whole(tmp_path):
    file, colour, alpha = tmp_path / "a.png", COLOUR / 65_535, BANDS[..., 3:4] / 65_535
    write_png(file, COLOUR)
    assert given(file) == pytest.approx(colour, abs=1e-7)
    eight_bits = np.array(Image.open(file).convert("L")) / 255
    assert given(file, 1)[..., 0] == pytest.approx(eight_bits, abs=1.5 / 255)
    write_png(file, BANDS[..., :4])
    assert given(file) == pytest.approx(alpha * colour + 1 - alpha, abs=1e-6)
    write_png(file, BANDS[..., [0, 3]])
    assert given(file, 1) == pytest.approx(alpha * colour[..., :1] + 1 - alpha, abs=1e-6)


@pytest.mark.parametrize(("orientation", "turns"), [(6, -1), (8, 1)])
def test_deep_colours_are_turned_upright(tmp_path, orientation, turns):
    write_tiff(tmp_path / "a.tif", COLOUR, extratags=[(274, "H", 1, orientation)])
    assert given(tmp_path / "a.tif") == pytest.approx(np.rot90(COLOUR, turns) / 65_535, abs=1e-7)


def test_premultiplied_colours_lie_over_white(tmp_path):
    alpha = BANDS[..., 3:4] / 65_535
    stored = np.dstack([np.rint(COLOUR * alpha).astype(np.uint16), BANDS[..., 3]])
    write_tiff(tmp_path / "a.tif", stored, extrasamples=[1])
    assert given(tmp_path / "a.tif") == pytest.approx(alpha * COLOUR / 65_535 + 1 - alpha, abs=1e-4)


@pytest.mark.parametrize("write", [write_png, write_tiff])
def test_deep_colours_that_are_cut_short_are_refused(tmp_path, write):
    write(tmp_path / "a", np.tile(COLOUR, (5, 5, 1)))
    content = (tmp_path / "a").read_bytes()
    (tmp_path / "a").write_bytes(content[: len(content) // 2])
    with pytest.raises(cl.ConceptLensError, match="damaged"):
        read_image(tmp_path / "a")


def test_white_in_a_twelve_bit_tiff(tmp_path):
    tags = {256: 2, 257: 1, 258: 12, 259: 1, 262: 1, 273: 8, 278: 1, 279: 3}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    pixels = b"\xff\xf8\x00\0"  # 4,095 and 2,048, packed.
    (tmp_path / "a.tif").write_bytes(b"II*\0\x0c\0\0\0" + pixels + b"\x08\0" + entries + bytes(4))
    assert np.array(read_image(tmp_path / "a.tif"))[0, :, 0].tolist() == [255, 128]
    assert given(tmp_path / "a.tif", 1).ravel() == pytest.approx([1, 2048 / 4095])


def test_a_result_says_what_was_assumed_or_lost(tmp_path):
    def explained(values, **options):
        Image.fromarray(values).save(tmp_path / "a.png")
        bundle = cl.ModelBundle(model=lambda batch: batch.mean((1, 2, 3)), name="m", **options)
        bundle = replace(bundle, normalisation=(0, 1))
        found = cl.explain(bundle, tmp_path / "a.png", players=cl.Patches(2), baseline=0)
        return found.prediction, " ".join(note for note in found.notes if "bit" in note)

    assert explained(GREY) == (pytest.approx(GREY.mean() / 65_535), "")
    assert "cut to 8" in explained(GREY, preprocess=ToTensor())[1]
    assert not explained((GREY >> 8) * 257, preprocess=ToTensor())[1]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda f: f.write_bytes(b"P6 6 4 65535 " + COLOUR.astype(">u2").tobytes()), "cut to 8"),
        (lambda f: write_tiff(f, BANDS[..., :4], photometric="separated"), "cut to 8"),
        (lambda f: write_tiff(f, BANDS[..., :4], extrasamples=[0]), "4 bands"),
        (lambda f: write_tiff(f, BANDS.astype("u1"), planarconfig="contig"), "5 bands"),
        (lambda f: write_tiff(f, np.stack([GREY] * 2), photometric="minisblack"), "first page"),
    ],
)
def test_nothing_is_cut_silently(tmp_path, write, message):
    write(tmp_path / "a")
    with pytest.warns(UserWarning, match=f"{message}.*give the array"):
        assert read_image(tmp_path / "a").size == (6, 4)


@pytest.mark.parametrize("values", [GREY, COLOUR], ids=["grey", "colour"])
def test_twelve_bits_in_sixteen_are_refused_until_they_are_stated(tmp_path, monkeypatch, values):
    file, values = tmp_path / "a.png", np.atleast_3d(values >> 4)
    write_png(file, values) if values.shape[2] == 3 else Image.fromarray(values[..., 0]).save(file)
    with pytest.raises(cl.ConceptLensError, match="CONCEPTLENS_IMAGE_BITS=12 if white is 4,095"):
        read_image(file)
    for bits, white in (("12", 4095), ("16", 65_535)):
        monkeypatch.setenv("CONCEPTLENS_IMAGE_BITS", bits)
        assert given(file, values.shape[2]) == pytest.approx(values / white)
        assert np.abs(np.array(read_image(file)) - 255 * (values / white)).max() <= 1
    for bits, message in (("10", "makes 1,023 white"), ("twelve", "whole number")):
        monkeypatch.setenv("CONCEPTLENS_IMAGE_BITS", bits)
        with pytest.raises(cl.ConceptLensError, match=message):
            read_image(file)


def test_a_tiff_may_state_its_white(tmp_path):
    Image.fromarray(GREY >> 4).save(tmp_path / "a.tif", tiffinfo={281: 4095})
    assert given(tmp_path / "a.tif", 1)[..., 0] == pytest.approx((GREY >> 4) / 4095)


def test_twelve_bits_are_never_cut_to_their_upper_four(tmp_path, monkeypatch):
    write_tiff(tmp_path / "a.tif", BANDS[..., :4] >> 4, photometric="separated")
    monkeypatch.setenv("CONCEPTLENS_IMAGE_BITS", "12")
    with pytest.raises(cl.ConceptLensError, match="only the upper 8 bits"):
        read_image(tmp_path / "a.tif")


def test_a_tiff_that_is_no_picture_gets_a_way_round(tmp_path):
    write_tiff(tmp_path / "a.tif", BANDS, photometric="minisblack", planarconfig="contig")
    with pytest.raises(cl.ConceptLensError, match=r"many bands.*tifffile"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("scan.DCM", bytes(200), "DICOM.*pydicom"),
        ("IM0001", bytes(128) + b"DICM", "DICOM.*pydicom"),
        ("brain.nii.gz", b"\x1f\x8b\x08\0", "NIfTI.*nibabel"),
        ("rows.npy", b"\x93NUMPY\x01\0", r"NumPy.*numpy\.load"),
        ("rows.npz", b"PK\x03\x04", "NumPy"),
        ("clip.mp4", b"\0\0\0\x18ftypmp42", "video"),
    ],
)
def test_other_formats_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "LICENSE").write_text("MIT")
    for read in (read_image, read_table, lambda file: list_images(file.parent)):
        with pytest.raises(cl.ConceptLensError, match=f"{name} is .*{message}"):
            read(tmp_path / name)
