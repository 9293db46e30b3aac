"""The checks that every reader makes before it opens a file."""

import os
import re
from contextlib import suppress
from pathlib import Path

from conceptlens.core.errors import ConceptLensError, suggest
from conceptlens.core.files import PathLike

# By the end of a file's name: its format, and what reads it.
_OTHER_FORMATS = {
    "dcm|dicom|ima": ("a DICOM file", "pydicom.dcmread(path).pixel_array"),
    r"nii(\.gz)?": ("a NIfTI file", "nibabel.load(path).get_fdata()"),
    "nrrd|mha|mhd": ("a medical volume", "SimpleITK"),
    "svs|ndpi|mrxs": ("a whole slide", "OpenSlide"),
    "jsonl|ndjson": ("a JSON Lines file", "pandas.read_json(path, lines=True)"),
    "npy|npz": ("a NumPy file", "numpy.load(path)"),
    "pt|pth": ("a PyTorch file", "torch.load(path)"),
    "h5|hdf5": ("an HDF5 file", "h5py"),
    "exr|hdr|jp2|jxl": ("a kind of image", "OpenCV or imageio"),
    "mp4|m4v|mov|avi|mkv|webm|mpe?g": ("a video", "imageio.v3.imread(path)"),
    "wav|mp3|flac|ogg": ("a sound file", "soundfile.read(path)"),
}
_DICOM_PREAMBLE = 128  # The bytes before that format's signature.


def existing_file(path: PathLike, kind: str, *, max_bytes: int | None = None) -> Path:
    """``path``, once it is known to be a readable file that is neither empty nor too large."""
    file = Path(path).expanduser()
    try:
        if file.is_dir():
            raise ConceptLensError(f"{file} is a folder. Give the path of the {kind} itself.")
        if not file.exists():
            raise ConceptLensError(f"The {kind} {file} does not exist. {path_hint(file)}")
        if not file.is_file():
            raise ConceptLensError(f"{file} is a pipe or a device. Save the {kind} to disk first.")
        file.open("rb").close()
        size = file.stat().st_size
    except OSError as error:
        raise ConceptLensError(
            f"Cannot read the {kind} {file}: {error.strerror}. Check its path and permissions."
        ) from error
    if size == 0:
        raise ConceptLensError(f"The {kind} {file} is empty. Save or download it again.")
    if max_bytes is not None and size > max_bytes:
        raise ConceptLensError(
            f"The {kind} {file} is {size / 1e6:,.0f} MB, above the limit of "
            f"{max_bytes / 1e6:,.0f} MB. Give a sample of it."
        )
    return file


def list_files(folder: Path) -> list[Path]:
    """The files in ``folder`` and below it that are not hidden, sorted by path."""
    files: list[Path] = []
    visited = set()
    # Path.rglob would pass over linked folders, and say nothing of unreadable ones.
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=_refuse_folder):
        target = Path(parent).resolve()
        if target in visited:  # A link that leads back would repeat the files for ever.
            folders.clear()
            continue
        visited.add(target)
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        files += [Path(parent, name) for name in names if not is_hidden(name)]
    return sorted(files)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _refuse_folder(error: OSError) -> None:
    raise ConceptLensError(
        f"Cannot read the folder {error.filename}: {error.strerror}. Check its permissions."
    ) from error


def refuse_other_format(file: Path) -> None:
    """Name the format of a file that could not be read, if it is a known one."""
    name = file.name.lower()
    if file.is_file():
        with suppress(OSError), file.open("rb") as stream:  # Scanners often write no extension.
            stream.seek(_DICOM_PREAMBLE)
            if stream.read(4) == b"DICM":
                name += ".dcm"
    for suffix, (kind, reader) in _OTHER_FORMATS.items():
        if re.search(rf"\.({suffix})$", name):
            raise ConceptLensError(
                f"{file} is {kind}, which conceptlens does not read. In Python, read it with "
                f"{reader} and give that, in the form that the model takes."
            )


def path_hint(missing: Path) -> str:
    """A sentence with the neighbours whose names are near that of a path that does not exist."""
    try:
        neighbours = [path.name for path in missing.parent.iterdir()]
    except OSError:
        neighbours = []
    hint = suggest(missing.name, neighbours)
    return hint if hint.startswith("Did you mean") else "Check the path."


def first_line(error: BaseException) -> str:
    """The gist of another library's error, to quote within a sentence."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".: ") if lines else type(error).__name__
