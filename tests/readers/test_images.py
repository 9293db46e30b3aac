import contextlib
import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import EpsImagePlugin, Image, ImageCms, ImageFile
from torchvision import transforms

from conceptlens.core.errors import ConceptLensError
from conceptlens.readers import images
from conceptlens.readers.bundle import ModelBundle
from conceptlens.readers.images import input_to_pixels, list_images, picture_to_input, read_image
from conceptlens.readers.models import as_bundle

PIXELS = np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)
GREY = PIXELS[..., 0]


def saved(picture, file, **options):
    picture.save(file, **options)
    return np.asarray(read_image(file))


@given(
    arrays(np.uint8, st.tuples(st.integers(1, 5), st.integers(1, 5), st.just(3))),
    st.sampled_from(["PNG", "tiff", "bmp", "webp"]),
)
def test_lossless_formats_round_trip(tmp_path_factory, pixels, suffix):
    file = tmp_path_factory.getbasetemp() / f"image.{suffix}"
    assert np.array_equal(saved(Image.fromarray(pixels), file, lossless=True), pixels)


@given(
    st.sampled_from(["png", "jpeg", "tiff", "webp", "bmp", "gif"]),
    st.floats(0, 1),
    st.binary(max_size=8),
)
def test_a_cut_file_is_whole_or_named(tmp_path_factory, kind, share, rubbish):
    file, stream = tmp_path_factory.getbasetemp() / f"cut.{kind}", io.BytesIO()
    Image.fromarray(PIXELS).resize((24, 16)).save(stream, kind)
    whole = np.asarray(Image.open(stream).convert("RGB"))
    content, cut = stream.getvalue(), int(share * len(stream.getvalue()))
    file.write_bytes(content[:cut])
    try:
        assert np.array_equal(read_image(file), whole)
    except ConceptLensError as error:
        assert file.name in str(error)
    file.write_bytes(content[:cut] + rubbish + content[cut + len(rubbish) :])
    with contextlib.suppress(ConceptLensError):
        assert read_image(file).mode == "RGB"


def test_a_phone_photo_is_turned_upright(tmp_path):
    exif, stored = Image.Exif(), Image.new("RGB", (32, 16))
    exif[0x0112] = 6
    stored.paste("white", (0, 0, 16, 16))
    read = saved(stored, tmp_path / "IMG_1.JPG", exif=exif)
    assert read.shape == (32, 16, 3)
    assert read[:12].min() > 250 and read[20:].max() < 5


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1), (8, 1)])
def test_exif_rotation(tmp_path, suffix, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    read = saved(Image.fromarray(PIXELS), tmp_path / f"a.{suffix}", exif=exif, lossless=True)
    assert np.array_equal(read, np.rot90(PIXELS, turns))


@pytest.mark.parametrize(
    ("values", "suffix"),
    [
        (GREY, "png"),
        (GREY.astype(np.uint16) * 257, "png"),
        (GREY.astype(np.uint16) * 257, "tiff"),
        (GREY.astype(np.uint16) * 257, "pgm"),
        ((GREY.astype(np.uint16) * 257).astype(">u2"), "tiff"),
        (GREY.astype(np.float32) / 255, "tiff"),
    ],
)
def test_greys_of_any_depth(tmp_path, values, suffix):
    read = saved(Image.fromarray(values), tmp_path / f"a.{suffix}")
    assert np.array_equal(read, np.dstack([GREY] * 3))


def test_a_bitmap_written_as_text(tmp_path):
    (tmp_path / "a.pbm").write_text("P1 2 1 0 1")
    assert np.asarray(read_image(tmp_path / "a.pbm")).tolist() == [[[255] * 3, [0] * 3]]


def test_a_deep_scan_whose_white_is_zero(tmp_path):
    scan = Image.fromarray(np.array([[0, 65_535]], dtype=np.uint16))
    assert saved(scan, tmp_path / "a.tif", tiffinfo={262: 0}).tolist() == [[[255] * 3, [0] * 3]]


def test_sixteen_bit_colour(tmp_path):
    tifffile = pytest.importorskip("tifffile")
    tifffile.imwrite(tmp_path / "a.tif", PIXELS.astype(np.uint16) * 257, photometric="rgb")
    assert np.array_equal(read_image(tmp_path / "a.tif"), PIXELS)


def test_a_cmyk_jpeg_is_not_inverted_even_if_its_profile_is_useless(tmp_path):
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for options in ({}, {"icc_profile": profile}):
        assert saved(cyan, tmp_path / "a.jpg", **options)[0, 0].tolist() == [0, 255, 255]


def test_cmyk_palette_and_alpha(tmp_path):
    cyan = Image.new("CMYK", (1, 1), (255, 0, 0, 0))
    assert saved(cyan, tmp_path / "a.tiff").tolist() == [[[0, 255, 255]]]
    veil = Image.new("RGBA", (1, 1), (255, 0, 0, 51))
    assert saved(veil, tmp_path / "a.png").tolist() == [[[255, 204, 204]]]
    assert saved(Image.new("LA", (1, 1), (0, 51)), tmp_path / "a.png").tolist() == [[[204] * 3]]
    assert saved(Image.new("1", (1, 1), 1), tmp_path / "a.png").tolist() == [[[255] * 3]]
    palette = Image.frombytes("P", (2, 1), bytes([0, 1]))
    palette.putpalette([0, 0, 0, 9, 8, 7])
    assert saved(palette, tmp_path / "b.png", transparency=0).tolist() == [[[255] * 3, [9, 8, 7]]]


def test_unreadable_images_are_named(tmp_path):
    Image.fromarray(PIXELS).resize((64, 64)).save(tmp_path / "a.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:-200])
    with pytest.raises(ConceptLensError, match=r"cut\.jpg is damaged"):
        read_image(tmp_path / "cut.jpg")
    with pytest.raises(ConceptLensError, match=r"depth\.tiff.*values run from"):
        saved(Image.fromarray(GREY.astype(np.float32)), tmp_path / "depth.tiff")
    with pytest.raises(ConceptLensError, match=r"counts\.tiff.*no standard value for white"):
        saved(Image.fromarray(GREY.astype(np.int32)), tmp_path / "counts.tiff")


def test_a_huge_image_is_refused_before_it_is_decoded(tmp_path, monkeypatch):
    (tmp_path / "a.pgm").write_bytes(b"P5 %d 1 255 " % (images.MAX_PIXELS + 1))
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    with pytest.raises(ConceptLensError, match=r"a\.pgm has more than .* pixels"):
        read_image(tmp_path / "a.pgm")


def test_postscript_named_as_a_photo_is_not_run(tmp_path, monkeypatch):
    Image.fromarray(PIXELS).save(tmp_path / "a.jpg", "EPS")
    runs = []
    monkeypatch.setattr(EpsImagePlugin, "Ghostscript", lambda *args, **_: runs.append(args))
    with pytest.raises(ConceptLensError, match=r"a\.jpg.*format that cannot be read"):
        read_image(tmp_path / "a.jpg")
    assert not runs


def test_listing_a_folder(tmp_path):
    with pytest.raises(ConceptLensError, match="contains no images"):
        list_images(tmp_path)
    with pytest.raises(ConceptLensError, match="absent does not exist"):
        list_images(tmp_path / "absent")
    wanted = ["a/deep/c.webp", "b.JPG", "c.png"]
    for name in [*wanted, ".DS_Store", "._b.JPG", "notes.txt", ".cache/d.png", "__MACOSX/e.png"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert list_images(tmp_path) == [tmp_path / name for name in wanted]


def test_plain_pixels_follow_the_first_convolution():
    picture = Image.fromarray(PIXELS)
    colour, grey = (
        as_bundle(ModelBundle(model=torch.nn.Conv2d(channels, 2, 1), name="", normalisation=(0, 1)))
        for channels in (3, 1)
    )
    assert torch.equal(picture_to_input(colour, picture), transforms.ToTensor()(picture))
    assert picture_to_input(grey, picture).shape == (1, 4, 6)


def preprocessed_by(transform):
    return as_bundle(ModelBundle(model=abs, name="", preprocess=transform))


def test_display_undoes_a_known_normalisation_and_stretches_an_unknown_one():
    normalise = transforms.Normalize([0.4, 0.5, 0.6], [0.1, 0.2, 0.3])
    bundle = preprocessed_by(transforms.Compose([transforms.ToTensor(), normalise]))
    tensor = picture_to_input(bundle, Image.fromarray(PIXELS))
    assert np.array_equal(input_to_pixels(bundle, tensor), PIXELS)
    for values, shown in [([0.2, 0.4], [51, 102]), ([-3.0, 5.0], [0, 255])]:
        pixels = input_to_pixels(as_bundle(abs), torch.tensor([[values]]))
        assert pixels.tolist() == [[[level] * 3 for level in shown]]


def test_preprocessing_must_end_in_a_tensor():
    with pytest.raises(ConceptLensError, match="ToTensor"):
        picture_to_input(preprocessed_by(transforms.Resize(2)), Image.fromarray(PIXELS))
