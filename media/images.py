"""Read images as a viewer shows them, upright and in 8-bit sRGB, and write them as PNG."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, PngImagePlugin, UnidentifiedImageError

from wan_sp.sp_backend.atomic import atomic_write
from wan_sp.sp_backend.errors import InputError, WanSPError

PNG_COMMENT = "Comment"
_MODE_OF_PROFILE = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}
_DAMAGE = (
    *(OSError, EOFError, IndexError, RuntimeError, SyntaxError, ValueError),
    *(struct.error, Image.DecompressionBombError),
)

# Not all of Pillow's formats: it also claims MPEG video and HDF5 data, and hands EPS to Ghostscript.
_FORMATS = (
    *("AVIF", "BMP", "DDS", "GIF", "JPEG", "JPEG2000", "PCX", "PNG"),
    *("PPM", "PSD", "QOI", "SGI", "TGA", "TIFF", "WEBP"),
)
_READ = {suffix: name for suffix, name in Image.registered_extensions().items() if name in _FORMATS}
_CAMERA_RAW = (".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".rw2", ".srw")
"""Most are TIFF files, in which Pillow would find only a thumbnail."""
_HEIF_BRANDS = (b"avif", b"avis", b"heic", b"heim", b"heis", b"heix", b"hevc", b"hevx", b"mif1", b"msf1")
"""These pictures have an mp4's structure, and FFmpeg would read one, or one of its tiles, as a video."""

IMAGE_SUFFIXES = {*_READ, *_CAMERA_RAW, ".avif", ".exr", ".hdr", ".heic", ".heif", ".hif", ".jxl"}
"""Those that say that a file is a picture, whether or not we can read its format."""

_UPRIGHT = {  # By EXIF orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_image(file: Path) -> Image.Image:
    with reading_image(file):
        if (stored := open_image(file)) is None:
            raise ValueError("it is damaged, or in a format that we do not read")
        with stored:
            return flatten(as_shown(stored))


def open_image(file: Path) -> Image.Image | None:
    """Open a picture by its content, or return None if the file is no picture. Call it in `reading_image`.

    This alone decides what a picture is, for every input of the command and the trainer.
    """
    suffix = file.suffix.lower()
    if suffix in _CAMERA_RAW:
        raise ValueError("it is a camera's raw file")
    # TGA has no signature, so a video might pass for one.
    formats = [name for name in dict.fromkeys(_READ.values()) if name != "TGA" or _READ.get(suffix) == name]
    try:
        return Image.open(file, formats=formats)
    except UnidentifiedImageError:
        with file.open("rb") as stream:
            start = stream.read(12)
    if start[4:8] == b"ftyp" and start[8:] in _HEIF_BRANDS:
        raise ValueError("it is HEIC, or an AVIF that Pillow cannot open")
    return None


def is_image(file: Path) -> bool:
    """Whether its suffix or its content says that a file is a picture, perhaps one that is refused."""
    if file.suffix.lower() in IMAGE_SUFFIXES:
        return True
    try:
        stored = open_image(file) if file.is_file() else None
    except _DAMAGE as error:
        return isinstance(error, ValueError)  # A refusal, unlike the OSError of a file that is locked.
    if stored is not None:
        stored.close()
    return stored is not None


def write_image(file: Path, pixels: np.ndarray, comment: str) -> None:
    """Write 8-bit RGB pixels as a PNG. `file` changes only once the picture is whole."""
    notes = PngImagePlugin.PngInfo()
    notes.add_itxt(PNG_COMMENT, comment)
    try:
        with atomic_write(file) as draft:
            Image.fromarray(pixels).save(draft, "PNG", pnginfo=notes)
    except OSError as error:
        raise WanSPError(
            f"The picture could not be written to {str(file)!r} ({error.strerror}); "
            "check that the disk has room, or choose another output."
        ) from error


@contextmanager
def reading_image(file: Path) -> Iterator[None]:
    """Turn Pillow's errors into an `InputError` that names the file."""
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"The image {str(file)!r} does not exist; check the path.") from None
    except _DAMAGE as error:
        raise InputError(
            f"{str(file)!r} cannot be read as an image ({error}); give a PNG or JPEG."
        ) from error


def as_shown(stored: Image.Image) -> Image.Image:
    """Apply the EXIF orientation and the colour profile, and return RGBA."""
    image = _upright(stored)
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers, with no set white")
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip rather than scale.
        deep = np.asarray(image)
        alpha = np.where(deep == image.info.get("transparency", -1), 0, 255)
        image = Image.fromarray(np.dstack([(deep / 257).round().clip(0, 255), alpha]).astype(np.uint8))
    shown = image.convert("RGBA")
    if profile := stored.info.get("icc_profile"):
        alpha_band = shown.getchannel("A")
        shown = _in_srgb(image if image.mode == "CMYK" else shown, profile)
        shown.putalpha(alpha_band)
    return shown


def flatten(image: Image.Image, backdrop: str = "white") -> Image.Image:
    """Composite RGBA onto a backdrop. The colour that is stored under a transparent pixel has no effect."""
    flat = Image.new("RGB", image.size, backdrop)
    flat.paste(image, mask=image)
    return flat


def as_mask(image: Image.Image, file: Path) -> Image.Image:
    """Convert RGBA to a grey mask.

    White paint on a clear layer is a mask. An image with a hole may mean the opposite, so it is refused.
    """
    mask = flatten(image, "black").convert("L")
    alpha = np.asarray(image.getchannel("A"))
    if alpha.min() < 128 and (np.asarray(mask)[alpha == 255] < 128).any():
        raise InputError(
            f"The mask {str(file)!r} has both transparent and dark parts, and either could be the one to "
            "keep; save it without transparency, white where to generate and black where to keep."
        )
    return mask


def _upright(stored: Image.Image) -> Image.Image:
    """Apply the EXIF orientation. Like a viewer, ignore EXIF data that is damaged.

    `ImageOps.exif_transpose` writes all the tags again, and fails on any that has the wrong type.
    """
    stored.load()  # Damage to the pixels is an error.
    try:
        turn = _UPRIGHT.get(stored.getexif().get(ExifTags.Base.Orientation, 1))
    except (*_DAMAGE, TypeError):
        return stored
    return stored if turn is None else stored.transpose(turn)


def _in_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """Convert to sRGB. Like a viewer, ignore a profile that is damaged or is for another pixel format."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = _MODE_OF_PROFILE[source.profile.xcolor_space]
        is_grey = len({band.tobytes() for band in image.split()[:3]}) == 1
        if (mode == "CMYK") == (image.mode == "CMYK") and (mode != "L" or is_grey):
            transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
            return transform.apply(image.convert(mode))
    except (OSError, KeyError, ImageCms.PyCMSError):
        pass
    return image.convert("RGB")
