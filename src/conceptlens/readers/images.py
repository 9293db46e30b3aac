"""Images: from files, to a model's input, and back for display."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.files import PathLike
from conceptlens.core.notes import note_assumption, note_doubt, with_notes
from conceptlens.readers import depth
from conceptlens.readers.bundle import IMAGENET, PLAIN_PIXELS, ModelBundle, Normalisation
from conceptlens.readers.inspection import input_channels
from conceptlens.readers.paths import (
    existing_file,
    first_line,
    is_hidden,
    list_files,
    path_hint,
    refuse_other_format,
)
from conceptlens.readers.processors import ProcessorTransform

# Above the 108 megapixels of a phone's camera. As three floats each, they take 1.4 GB.
MAX_PIXELS = 120_000_000
MOST_COLOURS = 4  # Red, green, blue and alpha.

# ITU-R 601-2, as in Pillow's conversion to grey.
_LUMA_WEIGHTS = np.array([[0.299], [0.587], [0.114]], dtype=np.float32)
# More than float32's rounding on a scale of 0 to 255, and less than a 16-bit step, which is 1/257.
_ROUNDING = 1e-3

_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif"}
    | {".ppm", ".pgm", ".pbm"}
    # Pillow needs a plug-in for these. Listing them gets a phone's photos named, not dropped.
    | {".heic", ".heif"}
)


def is_image_file(path: PathLike) -> bool:
    """Whether ``path`` has an image's extension and is not hidden. The file is not opened."""
    file = Path(path)
    return file.suffix.lower() in _SUFFIXES and not is_hidden(file.name)


def list_images(folder: PathLike) -> list[Path]:
    """The images in ``folder`` and below it, sorted by path."""
    root = Path(folder).expanduser()
    if root.is_file():
        raise ConceptLensError(f"{root} is a file. Give the folder that contains the images.")
    if not root.is_dir():
        raise ConceptLensError(f"The folder {root} does not exist. {path_hint(root)}")
    return images_among(list_files(root), root)


def images_among(files: list[Path], folder: Path) -> list[Path]:
    """Those of a folder's ``files`` that are images, of which there must be some."""
    found = list(filter(is_image_file, files))
    if found:
        return found
    for file in files:
        refuse_other_format(file)
    raise ConceptLensError(
        f"The folder {folder} contains no images. Put JPEG, PNG, WebP or TIFF files in it."
    )


@contextmanager
def without_pillows_warnings() -> Iterator[None]:
    """They concern metadata, or a size that is checked here.

    Threads share the filters, so whoever starts threads that read images must enter this too.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


@with_notes
def read_image(path: PathLike) -> Image.Image:
    """The image as a viewer shows it: upright, in 8-bit RGB, and over white where transparent.

    One that has more bits also carries them all, for ``picture_to_input``.
    """
    file = existing_file(path, "image")
    remedy = f"Remove it, save it again as JPEG or PNG, or {depth.AS_ARRAY}."
    try:
        with without_pillows_warnings(), file.open("rb") as stream:
            picture = Image.open(stream, formats=_formats())
            if picture.width * picture.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            levels = depth.colour_levels(picture, file)
            if levels is None:
                rgb = _to_rgb(_upright(picture))
            else:
                rgb = _carrying(levels, depth.high_bytes(levels))
            _note_what_is_left_out(picture)
            return rgb
    except depth.UnknownWhite as error:
        raise ConceptLensError(f"Cannot read the image {file}. {error}") from error
    except Image.DecompressionBombError as error:
        raise ConceptLensError(
            f"The image {file} has more than {MAX_PIXELS:,} pixels. Scale it down or crop it."
        ) from error
    except Image.UnidentifiedImageError as error:
        refuse_other_format(file)
        raise ConceptLensError(
            f"The image {file} is damaged or in a format that cannot be read, such as HEIC or a "
            f"TIFF with many bands or floating-point colours. {remedy}"
        ) from error
    except Exception as error:  # Pillow's decoders raise many types on damaged data.
        raise ConceptLensError(
            f"The image {file} is damaged or in a form that cannot be read ({first_line(error)}). "
            f"{remedy}"
        ) from error


def header_of(picture: PathLike | Image.Image) -> tuple[int, int, str, str]:
    """The width, height, format and mode as they are stored. No pixel is decoded."""
    if isinstance(picture, Image.Image):
        return *picture.size, picture.format or "unknown", picture.mode
    with (
        without_pillows_warnings(),
        Image.open(Path(picture).expanduser(), formats=_formats()) as file,
    ):
        return header_of(file)


def knows_preprocessing(bundle: ModelBundle) -> bool:
    """Whether the model or its user has said how pixels become its input."""
    return bundle.preprocess is not None or bundle.normalisation is not None


def normalisation_remedy(normalisation: Normalisation) -> str:
    """How to state a normalisation, in Python and on the command line."""
    mean, deviation = (",".join(f"{value:.4g}" for value in part) for part in normalisation)
    flag = "imagenet" if normalisation == IMAGENET else f"{mean}/{deviation}"
    if len(normalisation[0]) > 1:
        mean = f"[{mean}]"
        deviation = f"[{deviation}]"
    return f"ModelBundle(..., normalisation=({mean}, {deviation})) or --normalisation {flag}"


def picture_to_input(bundle: ModelBundle, picture: Image.Image) -> torch.Tensor:
    """One image as the model takes it, of shape ``(channels, h, w)``.

    Without ``bundle.preprocess`` these are its pixels at their own size and depth, under
    ``bundle.normalisation``, in grey if the model's first convolution takes one channel.
    """
    if not knows_preprocessing(bundle):
        raise ConceptLensError(
            "The model does not say how its images are preprocessed, and a wrong guess would "
            f"change its answers. For pixels in [0, 1], give {normalisation_remedy(PLAIN_PIXELS)}. "
            "Otherwise put in the mean and standard deviation of its training, or give preprocess=."
        )
    picture = _to_rgb(picture)
    levels = vars(picture).get("levels")
    if bundle.preprocess is None:
        in_grey = input_channels(bundle.model) == 1
        if levels is None:
            pixels = np.array(picture.convert("L") if in_grey else picture, "f4")
            levels = np.atleast_3d(pixels) / 255
        elif in_grey and levels.shape[2] == 3:
            levels = levels @ _LUMA_WEIGHTS
        channels = torch.from_numpy(levels).permute(2, 0, 1)
        return _normalised(channels.expand(1 if in_grey else 3, -1, -1), bundle.normalisation)
    if levels is not None and np.abs(255 * levels - np.asarray(picture)).max() > _ROUNDING:
        note_assumption(
            depth.CUT_TO_EIGHT_BITS.format("as preprocessing and resizing take 8-bit RGB")
        )
    prepared = bundle.preprocess(picture.copy())  # It may draw on the caller's image.
    if not isinstance(prepared, torch.Tensor | np.ndarray):
        raise ConceptLensError(
            f"preprocess returned a {type(prepared).__name__}. "
            "It must return a tensor of shape (channels, h, w): end it with ToTensor()."
        )
    tensor = torch.as_tensor(prepared)
    if tensor.ndim == 4 and len(tensor) == 1:
        tensor = tensor[0]
    if tensor.ndim != 3:
        raise ConceptLensError(
            f"preprocess returned shape {tuple(tensor.shape)}. It must return (channels, h, w)."
        )
    return tensor


def input_to_pixels(bundle: ModelBundle, tensor: torch.Tensor) -> np.ndarray:
    """What the model saw, for display: ``(channels, h, w)`` to uint8 of shape ``(h, w, 3)``.

    A known normalisation and order of colours are undone. Otherwise values in [0, 1] stay and
    others are stretched to that range. Any number of channels but three is shown in grey.
    """
    tensor = torch.as_tensor(tensor).detach().cpu()
    values = np.nan_to_num(tensor.float().numpy(), posinf=0, neginf=0)
    values = values[None] if values.ndim == 2 else values
    if tensor.dtype == torch.uint8 and values.max() > 1:
        values = values / 255
    elif bundle.normalisation and len(bundle.normalisation[0]) in (1, len(values)):
        mean, deviation = (np.reshape(part, (-1, 1, 1)) for part in bundle.normalisation)
        values = values * deviation + mean
    elif values.min() < -_ROUNDING or values.max() > 1 + _ROUNDING:
        values = (values - values.min()) / (np.ptp(values) or 1)
    if len(values) != 3:
        values = values.mean(axis=0, keepdims=True).repeat(3, axis=0)
    elif isinstance(bundle.preprocess, ProcessorTransform):
        values = values[bundle.preprocess.colours[1]]
    return np.rint(values.clip(0, 1) * 255).transpose(1, 2, 0).astype(np.uint8, order="C")


def _normalised(pixels: torch.Tensor, normalisation: Normalisation | None) -> torch.Tensor:
    parts = normalisation or PLAIN_PIXELS
    if any(len(part) not in (1, len(pixels)) for part in parts):
        raise ConceptLensError(
            f"The normalisation is {parts}, but the model's images have {len(pixels)} channel(s). "
            "Give one mean and one standard deviation, or one of each for every channel."
        )
    mean, deviation = (pixels.new_tensor(part)[:, None, None] for part in parts)
    return ((pixels - mean) / deviation).contiguous()


def _formats() -> list[str]:
    """Whatever its name, a file gets no other decoder: Pillow would run PostScript, for one."""
    known = Image.registered_extensions()
    return sorted({known[suffix] for suffix in _SUFFIXES & known.keys()})


def _upright(picture: Image.Image) -> Image.Image:
    ImageOps.exif_transpose(picture, in_place=True)
    picture.load()
    return picture


def _note_what_is_left_out(picture: ImageFile.ImageFile) -> None:
    tags = depth.tags_of(picture)
    remedy = f"To use them all, {depth.AS_ARRAY}."
    # A camera's JPEG may have a second frame, which only previews the first.
    if picture.format != "MPO" and getattr(picture, "is_animated", False):
        note_assumption(
            f"Only the first page or frame of a {picture.format} file was read. {remedy}"
        )
    bands = tags.get(ExifTags.Base.SamplesPerPixel, 1)
    extras = tags.get(ExifTags.Base.ExtraSamples, ())
    has_alpha = depth.PLAIN_ALPHA in extras or depth.PREMULTIPLIED_ALPHA in extras
    read = 3 if picture.mode == "RGBA" and not has_alpha else len(picture.getbands())
    if bands > read:
        note_doubt(f"A TIFF file has {bands} bands, but was read as {picture.mode}. {remedy}")


def _to_rgb(picture: Image.Image) -> Image.Image:
    greys = depth.grey_levels(picture)
    if greys is not None:
        return _carrying(greys, np.rint(255 * greys).astype(np.uint8))
    if picture.mode == "CMYK" and picture.info.get("icc_profile"):
        picture = _from_inks(picture)
    if picture.has_transparency_data:
        layer = picture if picture.mode == "RGBA" else picture.convert("RGBA")
        picture = Image.new("RGB", layer.size, "white")
        picture.paste(layer, mask=layer)
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _carrying(levels: np.ndarray, pixels: np.ndarray) -> Image.Image:
    """8-bit ``pixels``, ``(h, w, 1 or 3)``, as an RGB image that also carries its ``levels``."""
    picture = Image.fromarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))
    # Unlike ``info``, this does not pass to a cropped or resized copy.
    vars(picture)["levels"] = levels
    return picture


def _from_inks(picture: Image.Image) -> Image.Image:
    """Convert through the print profile, without which CMYK colours come out garish."""
    profile = io.BytesIO(picture.info["icc_profile"])
    screen = ImageCms.createProfile("sRGB")
    try:
        return ImageCms.profileToProfile(picture, profile, screen, outputMode="RGB") or picture
    except ImageCms.PyCMSError:
        return picture
