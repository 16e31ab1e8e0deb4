"""Footage between bars or within a page is treated as if it were alone, and nothing else is ever cropped."""

import json
from dataclasses import replace

import cv2
import numpy as np
import pytest

from runtime.spec import Spec
from runtime.video.job import process
from runtime.video.settings import Settings
from runtime.views import Region, RgbView

from .fake_gpu import GpuArray, fake_driver, on_cpu, on_fake, resize_on_the_cpu, to_host
from .helpers import noise, write_image
from .stand_ins import CLIP, STREAM, discs, fake_engine
from .videos import read_pngs, write_video

HEIGHT, WIDTH = 90, 160
TALL, LETTERBOX = (284, 160), Region(0, 96, 160, 186)
WIDE, IN_PAGE = (200, 320), Region(21, 33, 181, 123)


def footage(count=6, seed=0, speed=4, shape=(HEIGHT, WIDTH)):
    """A red disc that moves in front of a still, textured background."""
    texture = cv2.resize(noise(9, 16, seed=seed) // np.uint8([4, 2, 2]) + np.uint8([20, 70, 70]), shape[::-1])
    return [discs(shape, (25 + speed * t, 45, 18), background=texture)[0] for t in range(count)]


def plain(shape, colour=0):
    return np.full((*shape, 3), colour, np.uint8)


def placed(frames, surround, region):
    results = np.repeat(surround[None], len(frames), 0)
    results[(slice(None), *region.slices)] = frames
    return list(results)


def page():
    image = plain(WIDE, 240)
    image[:14], image[30:180, 240:300] = (40, 50, 90), (230, 30, 30)
    for y in range(145, 200, 14):
        cv2.putText(image, "Words on the page", (20, y), cv2.FONT_HERSHEY_SIMPLEX, 0.4, (0, 0, 0))
    return image


def prepared(frames):
    live = fake_engine().live()
    return [live.prepare(RgbView(frame)) for frame in frames]


def pictures(frames):
    return [frame.picture for frame in prepared(frames)]


@pytest.mark.parametrize("refine", [False, True])
@pytest.mark.parametrize("spec", [CLIP, STREAM])
def test_the_map_between_bars_is_that_of_the_footage_alone_and_zero_outside(spec, refine):
    engine, frames = fake_engine(spec), footage()
    maps = np.array(list(engine.stream(placed(frames, plain(TALL), LETTERBOX), refine=refine)))
    np.testing.assert_array_equal(maps[(slice(None), *LETTERBOX.slices)], list(engine.stream(frames, refine=refine)))
    maps[(slice(None), *LETTERBOX.slices)] = 0
    assert not maps.any()


@pytest.mark.parametrize("seed", range(12))
def test_dark_noisy_bars_of_any_size_are_found_in_one_frame_to_the_pixel(seed):
    rng = np.random.default_rng(seed)
    length, across, bar = rng.integers(120, 300), rng.integers(120, 300), rng.integers(12, 200)
    surround = (rng.integers(0, 40, 3) + rng.normal(0, 2, (across + 2 * bar, length, 3))).clip(0).astype(np.uint8)
    region = Region(0, bar, length, bar + across)
    (frame,) = placed(footage(1, seed, shape=region.shape), surround, region)
    assert pictures([frame]) == [region]
    assert pictures([frame.swapaxes(0, 1)]) == [Region(bar, 0, bar + across, length)]


@pytest.mark.parametrize("colour", [0, 255, (20, 40, 120)])
def test_a_caption_may_come_and_go_in_a_bar(colour):
    frames = placed(footage(), plain(TALL, colour), LETTERBOX)
    for frame in frames[0], frames[3]:
        cv2.putText(frame, "Wait for it", (15, 230), cv2.FONT_HERSHEY_SIMPLEX, 0.7, (255, 200, 0), 2)
    assert pictures(frames) == [LETTERBOX] * 6


@pytest.mark.parametrize(("surround", "region"), [(plain(TALL), LETTERBOX), (page(), IN_PAGE)])
def test_the_picture_grows_in_the_frame_in_which_an_object_appears_outside_it(surround, region):
    frames = placed(footage(), surround, region)
    cv2.circle(frames[4], (90, 20), 8, (230, 30, 30), cv2.FILLED)
    assert pictures(frames)[3:] == [region, *[Region.whole(surround.shape)] * 2]


@pytest.mark.parametrize("surround", [page(), plain(WIDE), plain(WIDE, 255)])
def test_footage_in_a_page_is_found_once_it_plays(surround):
    assert pictures(placed(footage(), surround, IN_PAGE)) == [Region.whole(WIDE), *[IN_PAGE] * 5]


def test_footage_that_pans_is_found_on_a_photograph():
    (panorama,) = footage(1, shape=(HEIGHT, 2 * WIDTH))
    frames = [panorama[:, 12 * t :][:, :WIDTH] for t in range(4)]
    assert pictures(placed(frames, footage(1, 5, shape=WIDE)[0] // 3, IN_PAGE))[2:] == [IN_PAGE] * 2


@pytest.mark.parametrize("colour", [0, 255, (0, 177, 64)])
def test_a_subject_on_a_plain_background_is_never_cropped(colour):
    background, card = plain(WIDE, colour), footage(1)
    still_card = placed(card, background, IN_PAGE)[0]
    videos = {
        "disc": [discs(WIDE, (100 + 5 * t, 100, 60), background=background)[0] for t in range(5)],
        "disc as tall as the frame": [discs(WIDE, (160, 100, 130), background=background)[0]] * 3,
        "still card": [still_card] * 3,
        "sliding card": [placed(card, background, IN_PAGE.shifted(t, 0))[0] for t in range(9)],
        "card that fades in": [(still_card * (t / 8)).astype(np.uint8) for t in range(9)],
    }
    for name, frames in videos.items():
        assert set(pictures(frames)) == {Region.whole(WIDE)}, name


def test_a_padded_product_a_night_sky_and_a_static_camera_are_never_cropped():
    book = Region(90, 0, 230, 200)
    sky = placed(footage(3, shape=(80, 320)), plain(WIDE, 4), Region(0, 120, 320, 200))
    moon = placed(footage(3), discs(TALL, (40, 30, 8), background=plain(TALL))[0], LETTERBOX)[:1]
    product = placed(footage(1, shape=book.shape), plain(WIDE, 255), book)
    for frames in (product, sky, moon, footage(10), [frame // 12 for frame in footage()]):
        assert set(pictures(frames)) == {Region.whole(frames[0].shape)}


def test_a_dark_part_of_the_footage_is_not_taken_for_more_bar():
    (frame,) = placed(footage(1), plain(TALL), LETTERBOX)
    frame[LETTERBOX.top : LETTERBOX.top + 20] = 8
    assert pictures([frame])[0].top <= LETTERBOX.top


def test_the_picture_changes_at_cuts():
    narrower = Region(0, 110, 160, 174)
    shots = [
        placed(footage(3), plain(TALL), LETTERBOX),
        placed(footage(3, 1, shape=narrower.shape), plain(TALL), narrower),
        [discs(TALL, (80, 140, 25), background=plain(TALL))[0]] * 3,
    ]
    frames = prepared(np.concatenate(shots))
    assert [frame.picture for frame in frames] == [LETTERBOX] * 3 + [narrower] * 3 + [Region.whole(TALL)] * 3
    assert [t for t, frame in enumerate(frames) if frame.after_cut] == [3, 6]


def test_motion_is_not_lost_where_the_picture_changes():
    maps = list(on_cpu(Spec(32, motion=True)).stream_motion(placed(footage(), page(), IN_PAGE)))
    assert [motion.any() for motion in maps] == [True] * 5 + [False]


def test_bars_do_not_hide_a_cut_within_a_clip():
    region, runs = Region(0, 24, 64, 40), []
    frames = footage(2, shape=region.shape) + footage(2, 1, shape=region.shape)
    fake_engine(replace(CLIP, network="lite"), runs=runs)(np.array(placed(frames, plain((64, 64)), region)))
    assert len(runs) == 3  # The clip runs once as it is, and then once for each shot.


def test_gpu_frames_between_bars_get_the_same_maps_for_a_small_download(monkeypatch):
    spec, frames = Spec(32), placed(footage(4), plain(TALL), LETTERBOX)
    for fake in fake_driver(None, monkeypatch):
        resize_on_the_cpu(fake, monkeypatch)
        with on_fake(fake, spec) as engine:
            maps = [to_host(each) for each in engine.stream(GpuArray(fake, frame) for frame in frames)]
        strips = 2 * 18 * 128 * 3  # The two edges are measured only once.
        assert fake.host_bytes <= 4 * 128 * 128 * 3 + strips + 4 * spec.outputs["check"].shape[1]
        del engine
    np.testing.assert_allclose(maps, list(on_cpu(spec).stream(frames)), atol=2.01 / 255)
    assert not np.array(maps)[:, : LETTERBOX.top].any()


@pytest.mark.parametrize("raw", [False, True])
def test_mam_run_draws_the_mask_of_the_footage_alone(tmp_path, raw):
    frames = footage(1)
    for name, (frame,) in {"alone": frames, "bars": placed(frames, plain(TALL), LETTERBOX)}.items():
        write_image(tmp_path / f"{name}.png", frame)
        process(tmp_path / f"{name}.png", tmp_path / name, fake_engine(), Settings("mask", "png", raw=raw))
    alone, bars = (read_pngs(tmp_path / name)[0].astype(int) for name in ("alone", "bars"))
    assert np.abs(bars[LETTERBOX.slices] - alone).max() <= 1
    assert bars.sum() == bars[LETTERBOX.slices].sum()


def test_boxes_are_in_the_frames_pixels_and_flag_a_cut_between_bars(tmp_path):
    frames = placed(footage(3, speed=0) + footage(3, 1, speed=0), plain(TALL), LETTERBOX)
    process(write_video(tmp_path / "in.mp4", frames), tmp_path / "out.jsonl", fake_engine())
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [line["frame"] for line in lines if line["cut"]] == [3]
    assert [line["boxes"][0]["y"] for line in lines] == pytest.approx([LETTERBOX.top + 45 - 18] * 6, abs=2)


@pytest.mark.parametrize("aspect", ["9:16", "1:1", "16:9"])
def test_a_crop_shows_no_bar_and_keeps_its_size_when_the_bars_end(tmp_path, aspect):
    frames = placed(footage(3), plain(TALL), LETTERBOX) + footage(3, 1, shape=TALL)
    settings = Settings("crop", "png", aspect=aspect)
    process(write_video(tmp_path / "in.mp4", frames), tmp_path / "out", fake_engine(), settings)
    crops = read_pngs(tmp_path / "out")
    assert crops.shape[2] == WIDTH
    assert crops.max(3).min() > 30
    assert (crops[..., 0] > 180).any((1, 2)).all()
