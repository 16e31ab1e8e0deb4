"""The crop pass, temporal smoothing, edges and colours, with fake engines."""

from dataclasses import replace
from itertools import product

import cv2
import numpy as np
import pytest

from runtime.refinement.crop_pass import RegionTracker
from runtime.refinement.regions import Crop, RegionLogits
from runtime.video.job import process
from runtime.video.settings import Settings
from runtime.views import Region, RgbView

from .helpers import noise, write_image
from .stand_ins import CLIP, RED, SIZE, STREAM, discs, fake_engine, iou, redness
from .videos import read_pngs, read_video, write_video

BOTH_KINDS = pytest.mark.parametrize("spec", [CLIP, STREAM])
SHAPE = (240, 400)
GREEN = np.float32([0, 177, 64])


def refined(engine, frames):
    return np.array(list(engine.stream(frames, refine=True)))


def errors(engine, scenes):
    """For each frame, the number of pixels that are wrong by more than a half."""
    frames, alphas = zip(*scenes, strict=True)
    return (np.abs(refined(engine, frames) - alphas) > 0.5).sum((1, 2))


@BOTH_KINDS
@pytest.mark.parametrize(
    ("shape", "places"),
    [
        (SHAPE, [(130, 90, 50)]),
        (SHAPE, [(60, 60, 40), (330, 180, 30), (200, 40, 14)]),
        (SHAPE, [(200, 120, 215)]),
        (SHAPE, [(0, 239, 60)]),
        ((720, 1280), [(910, 300, 14)]),
        ((401, 225), [(100, 300, 40)]),
        ((90, 1400), [(1100, 45, 25)]),
        ((90, 900), [(60, 45, 30), (450, 45, 30), (840, 45, 30)]),
        ((900, 90), [(45, 60, 30), (45, 450, 30), (45, 840, 30)]),
    ],
    ids=["one", "several", "filling", "corner", "tiny", "portrait", "wide", "wide and several", "tall and several"],
)
def test_refined_maps_are_nearer_the_truth(spec, shape, places):
    engine, (frame, alpha) = fake_engine(spec), discs(shape, *places)
    raw, fine = (engine.predict(frame, refine=refine) for refine in (False, True))
    assert iou(fine, alpha) > 0.95
    assert np.abs(fine - alpha).sum() < np.abs(raw - alpha).sum() / 2


@BOTH_KINDS
def test_nothing_and_everything_stay_so(spec):
    assert not refined(fake_engine(spec), [discs(SHAPE)[0]] * 6).any()
    assert refined(fake_engine(spec), [discs(SHAPE, (0, 0, 999))[0]] * 6).min() == 1


@BOTH_KINDS
def test_frames_may_be_of_any_size_and_change_it(spec):
    shapes = [*product([1, 2, 3, 4, 9], repeat=2), (1, 700), (700, 2), (3, 40000)]
    frames = [noise(*shape, seed=seed) for shape in shapes for seed in (0, 0)]
    for frame, saliency in zip(frames, fake_engine(spec).stream(frames, refine=True), strict=True):
        assert saliency.shape == frame.shape[:2]
        assert 0 <= saliency.min() <= saliency.max() <= 1
    assert [fake_engine(spec).predict(np.uint8([[colour]]), refine=True).item() for colour in (RED, GREEN)] == [1, 0]


@pytest.mark.parametrize("mode", ["mask", "cutout", "replace", "blur", "overlay"])
@pytest.mark.parametrize("shape", [(1, 1), (1, 4), (4, 1), (2, 2), (3, 300)])
def test_tiny_frames_are_drawn_in_every_mode(tmp_path, mode, shape):
    write_image(tmp_path / "a.png", discs(shape, (0, 0, 1.5))[0])
    process(tmp_path / "a.png", tmp_path / "b.png", fake_engine(), Settings(mode))
    assert cv2.imread(str(tmp_path / "b.png")).shape[:2] == shape


@BOTH_KINDS
def test_an_object_that_darts_out_of_its_region_is_not_cut_off(spec):
    places = [100, 100, 100, 100, 100, 125, 290, 150, 100, 100, 100, 100, 100]
    scenes = [discs(SHAPE, (x, 120, 30)) for x in places]
    assert errors(fake_engine(spec), scenes).max() < 60


@BOTH_KINDS
def test_an_object_is_found_as_it_comes_and_leaves_no_ghost_however_fast_it_is(spec):
    scenes = [discs(SHAPE, (60, 60, 30), *[(440 - 35 * (t - 6), 170, 25)] * (t > 6)) for t in range(17)]
    frames, alphas = zip(*scenes, strict=True)
    maps = refined(fake_engine(spec), frames)
    for saliency, alpha in zip(maps, alphas, strict=True):
        assert saliency[cv2.dilate(alpha, np.ones((9, 9))) == 0].max() < 0.1
    assert min(map(iou, maps[9:], alphas[9:])) > 0.95


def engine_with_key_frames():
    """Like lite, it finds only what is near an object of the clip's key frame, which is its second frame."""
    engine = fake_engine(replace(CLIP, network="lite"))
    run = engine.backend.run

    def run_with_key_frame(inputs):
        outputs = run(inputs)
        outputs["saliency"][0] *= cv2.dilate(outputs["saliency"][0, 1], np.ones((9, 9)))
        return outputs

    engine.backend.run = run_with_key_frame
    return engine


def frames_with_second_object(engine, length, present):
    """The frames whose refined maps have a second object, which is far from the first and only in `present`."""
    without, both = (discs((120, 200), (30, 30, 15), *more)[0] for more in ([], [(165, 90, 12)]))
    maps = refined(engine, [both if t in present else without for t in range(length)])
    return np.flatnonzero(maps[:, 90, 165] > 0.5).tolist()


@BOTH_KINDS
@pytest.mark.parametrize("entry", range(8, 12))
@pytest.mark.parametrize(("length", "duration"), [(12, 4), (20, 2), (20, 12)])
def test_a_second_object_far_from_the_first_is_there_at_once_however_briefly(spec, entry, length, duration):
    present = range(entry, min(entry + duration, length))
    assert frames_with_second_object(fake_engine(spec), length, present) == list(present)


@pytest.mark.parametrize(
    ("length", "present", "found"),
    [
        # It enters before or on key frame 9, so it is found at once.
        (12, range(9, 12), range(9, 12)),
        (20, range(8, 10), range(8, 10)),
        (20, range(9, 11), range(9, 11)),
        (20, range(8, 20), range(8, 20)),
        (20, range(5, 20), range(5, 20)),
        # It enters just after that key frame, so it is found at the next one, or never if it has left by then.
        (20, range(10, 20), range(13, 20)),
        (20, range(11, 20), range(13, 20)),
        (20, range(10, 12), []),
        (20, range(11, 13), []),
    ],
)
def test_with_key_frames_a_second_object_is_found_once_a_key_frame_shows_it(length, present, found):
    assert frames_with_second_object(engine_with_key_frames(), length, present) == list(found)


def test_a_faint_map_has_no_seam_at_the_regions_border():
    frame, _ = discs(SHAPE, (200, 120, 60))
    saliency = fake_engine(predict=lambda pixels: np.maximum(redness(pixels), 0.3)).predict(frame, refine=True)
    row = saliency[120, :132]
    assert (row[0], row[-1]) == (0, pytest.approx(0.3, abs=0.02))
    assert np.abs(np.diff(row)).max() < 0.25


def test_a_bystander_that_only_the_crop_pass_sees_at_its_border_is_left_out():
    def predict(pixels):
        saliency = redness(pixels)
        saliency[:5, :5] = saliency.mean() > 0.2
        return saliency

    frame, alpha = discs(SHAPE, (200, 120, 60))
    assert np.abs(fake_engine(predict=predict).predict(frame, refine=True) - alpha).max() < 0.5


def test_a_bystander_does_not_blink_in_a_still_video():
    frames = [discs(SHAPE, (200, 120, 140))[0] for _ in range(10)]
    frames[5][:] = frames[5] | 1  # Odd values make the engine miss part of the object in this frame.

    def predict(pixels):
        saliency = redness(pixels)
        saliency[28:36, 29:35] *= pixels[32, 32, 0] % 2 == 0
        return saliency

    engine = fake_engine(predict=predict)
    assert list(engine.stream(frames))[5][120, 200] < 0.01
    assert refined(engine, frames)[:, 120, 200].min() > 0.8


@BOTH_KINDS
def test_each_shot_is_refined_as_if_it_were_alone_in_any_batches(spec):
    dark = np.full((120, 200, 3), (0, 20, 10))
    shots = [
        [discs((120, 200), (40 + 3 * t + 25 * n, 60, 20), background=dark if n % 2 else None)[0] for t in range(length)]
        for n, length in enumerate([18, 1, 5, 2, 13])
    ]
    alone = np.concatenate([refined(fake_engine(spec), shot) for shot in shots])
    for batch in [1] if spec.stream else [1, 3]:
        np.testing.assert_array_equal(
            refined(fake_engine(replace(spec, max_batch=batch)), np.concatenate(shots)), alone
        )


def test_the_coarse_pass_adds_a_quarter_to_a_clip_engines_runs():
    runs, frame = [], discs((60, 100), (40, 30, 12))[0]
    assert len(refined(fake_engine(runs=runs), [frame] * 64)) == 64
    assert len(runs) == 16 + 4 + 1  # The extra run is the coarse pass on the last frame.


def test_the_region_grows_at_once_shrinks_slowly_and_waits_only_for_a_tiny_object():
    small, large = np.array([500, 500, 540, 540.0]), np.array([300, 300, 700, 700.0])
    tracker = RegionTracker((1000, 1000))
    widths = [tracker.update(box, 1).shape[1] for box in [small, large, *[small] * 40]]
    assert widths[1] > 400 > 80 > widths[-1]
    assert all(0.8 < ratio <= 1 for ratio in np.divide(widths[2:], widths[1:-1]))
    assert [tracker.update(None, 4).shape[1] < 80 for _ in range(9)] == [True] * 8 + [False]
    assert [tracker.update(box, 1).shape for box in (large, None)][1] == (1000, 1000)


@pytest.mark.parametrize("shape", [(50, 70), (40, 700), (700, 40)])
def test_a_crop_and_its_patch_put_everything_back_in_its_place(shape):
    ramp = np.add.outer(*(np.linspace(10, 120, side) for side in shape))
    crop = Crop.whole(RgbView(np.dstack([ramp.round().astype(np.uint8)] * 3)))
    patch = crop.patch(crop.pixels(SIZE)[..., 0] / np.float32(255))
    part = Region(4, 6, shape[1] - 8, shape[0] - 2)
    np.testing.assert_allclose(255 / (1 + np.exp(-patch.resample(part, part.shape))), ramp[part.slices], atol=1.5)
    beside = RegionLogits(part, patch.logits).resample(crop.region, shape) == -12
    assert beside.sum() == np.prod(shape) - np.prod(part.shape)


def test_an_edge_has_no_steps_even_where_colours_cannot_help():
    frame, _ = discs((1080, 1920), (900, 500, 300), colour=(104, 100, 100), background=np.float32([100, 100, 100]))

    def predict(pixels):
        return 1 / (1 + np.exp(-cv2.GaussianBlur(6 * (pixels[..., 0] - np.float32(102)), (0, 0), 1)))

    def roughness(saliency):
        (outline,) = cv2.findContours((saliency > 0.5).view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]
        return np.hypot(*(outline[:, 0] - (900, 500)).T).std()

    engine = fake_engine(predict=predict)
    assert roughness(engine.predict(frame, refine=True)) < min(roughness(engine.predict(frame)) / 2, 1.5)


def too_generous(pixels):
    """As a network is: its mask stands a little outside the object, and fills narrow gaps, but is less sure there."""
    closed = cv2.morphologyEx(redness(pixels), cv2.MORPH_CLOSE, np.ones((5, 5), np.uint8))
    return np.maximum(redness(pixels), 0.99 * cv2.dilate(closed, np.ones((2, 2), np.uint8)))


@pytest.mark.parametrize("motion_blur", [1, 25])
@pytest.mark.parametrize(("mode", "output"), [("replace", "b.mp4"), ("cutout", "b")])
def test_a_subject_on_a_green_screen_has_no_green_rim_at_1080p(tmp_path, mode, output, motion_blur):
    shade = cv2.resize(noise(20, 30), (1920, 1080)) // 4 + np.uint8([180, 60, 60])
    frame, alpha = discs(
        (1080, 1920), (800, 600, 200), (1104, 600, 100), (800, 330, 90), colour=shade, background=GREEN
    )
    frame, alpha = (cv2.blur(image, (motion_blur, 1)) for image in (frame, alpha))
    video = write_video(tmp_path / "a.mp4", [frame] * 2)

    def green_pixels(raw):
        settings = Settings(mode, None if mode == "replace" else "png", "white" if mode == "replace" else None, raw=raw)
        process(video, tmp_path / output, fake_engine(predict=too_generous), settings, overwrite=True)
        if mode == "replace":
            shown = read_video(tmp_path / output)[1].astype(int)
        else:
            cut_out = read_pngs(tmp_path / output)[1]
            assert not cut_out[cut_out[..., 3] == 0].any()
            shown = 255 - (255 - cut_out[..., :3]) * (cut_out[..., 3:] / 255)
        assert (shown[..., 1] < 200)[alpha == 1].mean() > 0.99
        return (shown[..., 1] - np.maximum(shown[..., 0], shown[..., 2]) > 12).sum()

    assert green_pixels(raw=True) > 5000
    assert green_pixels(raw=False) == 0


@pytest.mark.parametrize(("screen", "colour"), [(GREEN, (200, 220, 40)), ((0, 70, 190), (150, 30, 230))])
def test_an_object_that_has_some_of_the_screens_tint_keeps_its_colour(tmp_path, screen, colour):
    def predict(pixels):
        return np.float32(pixels[..., 0] > 80)

    write_image(tmp_path / "a.png", discs((480, 640), (300, 240, 120), colour=colour, background=np.float32(screen))[0])
    process(tmp_path / "a.png", tmp_path / "b.png", fake_engine(predict=predict), Settings("cutout"))
    cut_out = cv2.imread(str(tmp_path / "b.png"), cv2.IMREAD_UNCHANGED)
    assert (cut_out[..., 3] > 127).sum() == pytest.approx(np.pi * 120**2, rel=0.01)
    assert np.abs(cut_out[cut_out[..., 3] > 0][:, 2::-1] - np.array(colour)).max() < 8


@pytest.mark.parametrize(("screen", "shirt"), [(GREEN, (16, 170, 70)), ((20, 110, 210), (36, 110, 195))])
def test_clothes_of_the_screens_or_the_skys_colour_get_no_holes_and_keep_it(tmp_path, screen, shirt):
    def predict(pixels):
        return np.float32(pixels[..., 0] > screen[0] + 8)

    frame, alpha = discs((480, 640), (300, 240, 120), background=np.float32(screen))
    frame[200:280][alpha[200:280] > 0] = shirt
    write_image(tmp_path / "a.png", frame)
    process(tmp_path / "a.png", tmp_path / "b.png", fake_engine(predict=predict), Settings("cutout"))
    inside = cv2.erode(alpha, np.ones((15, 15))) == 1
    cut_out = cv2.imread(str(tmp_path / "b.png"), cv2.IMREAD_UNCHANGED)[inside]
    assert cut_out[:, 3].min() == 255
    assert (np.abs(cut_out[:, 2::-1] - frame[inside].astype(int)).max(1) > 20).mean() < 0.005


def test_the_old_background_leaves_no_fringe_on_a_soft_edge(tmp_path):
    alpha = cv2.GaussianBlur(discs((480, 640), (300, 240, 120))[1], (0, 0), 2)[..., None]
    write_image(tmp_path / "a.png", np.rint(alpha * RED + (1 - alpha) * 220).astype(np.uint8))
    process(tmp_path / "a.png", tmp_path / "b.png", fake_engine(), Settings("cutout"))
    cut_out = cv2.imread(str(tmp_path / "b.png"), cv2.IMREAD_UNCHANGED)
    assert np.abs(cut_out[..., 3] / 255 - alpha[..., 0]).mean() < 0.005
    assert np.abs(cut_out[cut_out[..., 3] > 0][:, 2::-1] - np.array(RED)).max() < 40  # The background is 190 away.


def test_a_stronger_blur_leaves_less_of_the_background(tmp_path):
    write_image(
        tmp_path / "a.png",
        discs((360, 480), (100, 100, 50), background=cv2.resize(noise(24, 32), (480, 360)) // (4, 1, 1))[0],
    )

    def contrast(strength):
        process(tmp_path / "a.png", tmp_path / "b.png", fake_engine(), Settings("blur", blur=strength), overwrite=True)
        return cv2.imread(str(tmp_path / "b.png"))[:, 240:, 1].std()

    weak, default, one, strong = map(contrast, (0.1, None, 1, 10))
    assert weak > 1.2 * default == 1.2 * one > 3 * strong
