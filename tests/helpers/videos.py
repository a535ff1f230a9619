"""Small synthetic videos in which each frame shows its own number."""

from fractions import Fraction

import av
import numpy as np

BIT_COUNT = 10
BAR_WIDTH = 8
FRAME_HEIGHT = 32


def create_numbered_frame(number):
    """Draw the bits of `number` as black and white bars, which survive lossy compression."""
    bits = (number >> np.arange(BIT_COUNT)) & 1
    return np.tile((255 * bits).repeat(BAR_WIDTH).astype(np.uint8)[:, None], (FRAME_HEIGHT, 1, 3))


def read_frame_number(pixels):
    bits = pixels[FRAME_HEIGHT // 2, BAR_WIDTH // 2 :: BAR_WIDTH, 0] > 127
    return int(bits @ (1 << np.arange(BIT_COUNT)))


def write_video(path, ticks, rate=10, codec="libx264", first_number=0, options=None, muxer_options=None, display=None):
    """Write one numbered frame at each of `ticks`, in units of 1 / `rate` seconds, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", container_options=muxer_options) as container:
        stream = container.add_stream(codec, rate, options={"g": "12", "bf": "2", "threads": "1"} | (options or {}))
        stream.cctx.width = BIT_COUNT * BAR_WIDTH
        stream.cctx.height = FRAME_HEIGHT
        stream.cctx.pix_fmt = "yuv420p"
        if display:
            stream.set_display_rotation(**display)
        for number, tick in enumerate(ticks, first_number):
            frame = av.VideoFrame.from_ndarray(create_numbered_frame(number), "rgb24")
            frame.pts = tick
            frame.time_base = 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
