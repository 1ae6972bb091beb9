import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from wan_sp.media.images import as_mask, read_image
from wan_sp.sp_backend.errors import InputError

CLEAN = np.random.default_rng(0).integers(0, 256, (7, 11, 3), np.uint8)
GREY = CLEAN[..., 0]
HOLE = GREY < 100
STORED_AS = {  # By EXIF orientation.
    2: np.fliplr(CLEAN),
    3: np.rot90(CLEAN, 2),
    4: np.flipud(CLEAN),
    5: CLEAN.swapaxes(0, 1),
    6: np.rot90(CLEAN),
    7: np.rot90(CLEAN, 2).swapaxes(0, 1),
    8: np.rot90(CLEAN, -1),
}


@pytest.fixture
def read(tmp_path):
    def save_and_read(picture, suffix="png", **options):
        picture = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
        picture.save(file := tmp_path / f"鷺: é %d.{suffix}", **options)
        return np.asarray(read_image(file))

    return save_and_read


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp"])
@pytest.mark.parametrize("orientation", STORED_AS)
def test_it_is_turned_upright(read, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert np.array_equal(read(STORED_AS[orientation], suffix, exif=exif, lossless=True), CLEAN)


def test_a_turned_jpeg_with_a_tag_of_the_wrong_type_is_turned_upright(read):
    orientation = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    assert np.array_equal(read(STORED_AS[6], "jpg", exif=exif), np.rot90(read(STORED_AS[6], "jpg"), -1))


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp"])
@pytest.mark.parametrize("exif", [b"no TIFF header", b"II*\0", b"MM\0*\xff\xff\xff\xff"])
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_damaged_exif_data_is_passed_over(read, suffix, exif):
    assert np.array_equal(read(CLEAN, suffix, exif=b"Exif\0\0" + exif), read(CLEAN, suffix))


@pytest.mark.parametrize("key", ["exif", "Raw profile type exif"])
def test_a_pngs_text_that_only_claims_to_be_exif_is_passed_over(read, key):
    notes = PngImagePlugin.PngInfo()
    notes.add_itxt(key, "\nexif\n4\nnone")
    assert np.array_equal(read(CLEAN, pnginfo=notes), CLEAN)


def test_other_kinds_of_pixel_give_the_same_colours(read):
    palette = Image.fromarray(np.arange(77, dtype=np.uint8).reshape(7, 11))
    palette.putpalette(CLEAN.tobytes())
    assert np.array_equal(read(palette), CLEAN)
    assert np.array_equal(read(Image.fromarray(CLEAN).convert("CMYK"), "tiff"), CLEAN)
    assert np.array_equal(read(Image.fromarray(CLEAN).convert("RGBA")), CLEAN)
    deep = GREY.astype(np.uint16) * 257
    for stored, suffix in ((GREY, "png"), (deep, "png"), (deep, "pgm"), (deep.astype(">u2"), "tiff")):
        assert np.array_equal(read(stored, suffix), np.dstack([GREY] * 3))


def test_a_cmyk_jpeg_is_not_inverted(read):
    flat = Image.new("RGB", (16, 16), (200, 30, 40))
    assert np.abs(read(flat.convert("CMYK"), "jpg", quality=100) - np.array([200, 30, 40])).max() <= 1


def test_16_bit_colour(tmp_path):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    rows = b"".join(b"\0" + (row.astype(int) * 257).astype(">u2").tobytes() for row in CLEAN)
    chunks = b"IHDR" + struct.pack(">IIBBBBB", 11, 7, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"
    (file := tmp_path / "deep.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks)))
    assert np.array_equal(read_image(file), CLEAN)


def test_what_is_transparent_is_white_whatever_it_hides(read):
    alpha = np.where(HOLE, 0, 255).astype(np.uint8)
    assert np.array_equal(read(np.dstack([CLEAN, alpha])), np.where(HOLE[..., None], 255, CLEAN))
    keyed, expected = np.where(HOLE, 7, GREY), np.dstack([np.where(HOLE, 255, GREY)] * 3)
    assert np.array_equal(read(np.dstack([GREY, alpha])), expected)
    assert np.array_equal(read(Image.fromarray(keyed).convert("P"), transparency=7), expected)
    assert np.array_equal(read(keyed.astype(np.uint16) * 257, transparency=7 * 257), expected)
    assert read(Image.new("RGBA", (1, 1), (0, 255, 55, 51))).tolist() == [[[204, 255, 215]]]


def test_a_colour_profile_is_applied_and_a_damaged_one_is_passed_over(read):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"_XYZ").replace(b"bXYZ", b"rXYZ").replace(b"_XYZ", b"bXYZ")
    stored = np.dstack([CLEAN[..., ::-1], np.where(HOLE, 0, 255).astype(np.uint8)])
    expected = np.where(HOLE[..., None], 255, CLEAN).astype(int)
    assert np.abs(read(stored, icc_profile=swapped) - expected).max() <= 1
    for profile in (srgb, srgb[:100]):
        assert np.array_equal(read(CLEAN, icc_profile=profile), CLEAN)


def test_a_mask_may_be_white_paint_on_a_clear_layer_but_not_a_picture_with_a_hole():
    alpha = np.where(HOLE, 0, 255).astype(np.uint8)
    paint = np.where(HOLE[..., None], CLEAN, 255)
    assert np.array_equal(as_mask(Image.fromarray(np.dstack([paint, alpha])), "m.png"), alpha)
    assert np.array_equal(as_mask(Image.fromarray(GREY).convert("RGBA"), "m.png"), GREY)
    with pytest.raises(InputError, match="both transparent and dark parts"):
        as_mask(Image.fromarray(np.dstack([CLEAN, alpha])), "m.png")


def test_what_cannot_be_read_is_refused(read, tmp_path):
    with pytest.raises(InputError, match="floating-point"):
        read(GREY / np.float32(255), "tiff")
    Image.fromarray(CLEAN).save(file := tmp_path / "cut.png")
    file.write_bytes(file.read_bytes()[:150])
    with pytest.raises(InputError, match="cannot be read as an image"):
        read_image(file)
